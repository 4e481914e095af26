"""C++ for compilers in the CUDA family. What differs between them is in a `Dialect`."""

from halden.compiler.cpp.dialect import Dialect
from halden.compiler.cpp.source import TABLE_ENTRY, VALUE_ENTRY, dynamic_shared_bytes, emit_cpp

__all__ = ["TABLE_ENTRY", "VALUE_ENTRY", "Dialect", "dynamic_shared_bytes", "emit_cpp"]
