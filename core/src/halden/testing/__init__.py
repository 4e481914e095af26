"""Tools for testing backends and the programs that use them.

`conformance` is the suite that every backend must pass, `plugin` runs it under pytest, and `mock`
is a strict backend for tests. Importing this package or `mock` does not import pytest.
"""
