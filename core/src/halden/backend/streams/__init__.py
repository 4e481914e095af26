"""The engine for drivers that are shaped like CUDA's: streams, events, modules and graphs."""

from halden.backend.streams.executable import Layout, ModuleExecutable
from halden.backend.streams.vendor import Aim, KernelCall, Vendor

__all__ = ["Aim", "KernelCall", "Layout", "ModuleExecutable", "Vendor"]
