"""The package version."""

RELEASE = "0.2.0"
RELEASE_YEAR = 2027  # Two-digit years are placed relative to this, so that a result does not depend on the day.
