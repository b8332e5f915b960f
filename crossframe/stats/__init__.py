"""The statistics: NumPy in, NumPy out."""
