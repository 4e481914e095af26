"""The worker pool: its data layout, its code, and the Python side that owns it."""
