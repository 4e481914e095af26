"""The engine for drivers that are shaped like CUDA's: streams, events, modules and graphs.

A plugin implements `Vendor`, opens a `StreamDevice` over it, registers `PoolAllocator` and
`GraphCommandBuffer`, and compiles the C++ that `generate` gives.
"""

from halden.backend.streams.allocator import PoolAllocator
from halden.backend.streams.device import StreamDevice
from halden.backend.streams.executable import Layout, ModuleExecutable
from halden.backend.streams.freeing import FreeingThread
from halden.backend.streams.graph import GraphCommandBuffer
from halden.backend.streams.kernel import generate
from halden.backend.streams.vendor import Aim, KernelCall, Vendor

__all__ = [
    "Aim",
    "FreeingThread",
    "GraphCommandBuffer",
    "KernelCall",
    "Layout",
    "ModuleExecutable",
    "PoolAllocator",
    "StreamDevice",
    "Vendor",
    "generate",
]
