"""Folds, splitters, and the detection of duplicates, groups and time structure."""
