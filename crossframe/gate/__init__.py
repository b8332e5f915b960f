"""Decide whether a candidate version may replace the current one."""
