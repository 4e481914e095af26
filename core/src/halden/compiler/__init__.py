"""From a Python function to typed, structured IR, and on towards code. Knows no device."""
