"""Collective and point-to-point communication between devices and between processes."""
