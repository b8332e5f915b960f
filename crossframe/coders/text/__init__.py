"""Coders with a sparse design matrix: free text, tags and coordinates."""
