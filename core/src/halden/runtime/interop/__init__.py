"""Sharing arrays and streams with other libraries."""
