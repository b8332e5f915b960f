"""The store: published versions and their state."""
