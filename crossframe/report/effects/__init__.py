"""Estimate each input's marginal and adjusted effects, with standard errors."""
