"""From a Python function to `ir.Kernel`."""

from halden.compiler.frontend.source import capture

__all__ = ["capture"]
