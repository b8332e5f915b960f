"""A fitted plan as plain data, its file format, and the back ends that evaluate it."""
