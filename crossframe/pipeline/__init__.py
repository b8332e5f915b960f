"""The steps of a design, and their sequence."""
