"""The SQL back end."""
