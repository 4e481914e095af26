"""Which ELF files this processor can load."""

from typing import NoReturn

from halden.backend import InvalidExecutableError, elf

#: The most bytes of a file, and of the memory that it asks for.
MAX_BYTES = 1 << 30
_MACHINES = {3: "i386", 40: "arm", 62: "x86_64", 183: "aarch64", 190: "CUDA", 224: "AMDGPU"}


def refuse(reason: str) -> NoReturn:
    raise InvalidExecutableError(f"the cpu driver cannot load this binary: {reason}")


def read(data: bytes, kind: int, architecture: str) -> elf.File:
    """A file of the given kind for the given architecture, whose tables lie within it."""
    if len(data) > MAX_BYTES:
        refuse(f"it has {len(data)} bytes, and the limit is {MAX_BYTES}")
    if not data.startswith(elf.MAGIC):
        refuse(f"it starts with {data[:4]!r}, so it is not an ELF shared library")
    file = elf.File(data)
    built_for = _MACHINES.get(file.machine, f"machine {file.machine}")
    if built_for != architecture:
        refuse(f"it was built for {built_for}, and this processor is {architecture}")
    if file.kind != kind:
        wanted = "a shared library" if kind == elf.SHARED_OBJECT else "an object file"
        refuse(f"it has ELF type {file.kind}, and {wanted} has {kind}")
    if not (file.sections or file.segments):
        elf.corrupt("it has no sections and no segments")
    return file
