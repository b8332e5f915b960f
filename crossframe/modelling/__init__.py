"""Fit and validate a model on the cross-frame."""
