"""Coders whose inputs are found by a search: pairs and formulas."""
