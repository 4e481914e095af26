"""The tests that every backend must pass. They use only halden's public API."""
