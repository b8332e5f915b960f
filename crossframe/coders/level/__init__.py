"""Coders of a single input's levels or bins."""
