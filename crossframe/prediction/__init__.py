"""Fitted models as data, and their predictions. Nothing here imports training code."""
