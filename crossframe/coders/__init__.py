"""The coders. `base` defines the protocol, and `registry` selects the coders for a design."""
