"""A checked reader of 64-bit little-endian ELF. Any bytes may arrive here."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from halden.backend import InvalidExecutableError

#: The most bytes of a file, and of the memory that it asks for.
MAX_BYTES = 1 << 30
MAX_NAME = 4096
RELOCATABLE, SHARED_LIBRARY = 1, 3
_MACHINES = {3: "i386", 40: "arm", 62: "x86_64", 183: "aarch64", 190: "CUDA", 224: "AMDGPU"}


def refuse(reason: str) -> NoReturn:
    raise InvalidExecutableError(f"the cpu driver cannot load this binary: {reason}")


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int


class Bytes:
    """Bytes whose every read is checked. `what` names the thing read, for the error."""

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = data

    def slice(self, offset: int, size: int, what: str) -> bytes:
        if not 0 <= offset <= offset + size <= len(self.data):
            refuse(
                f"it is truncated or corrupt: {what} takes bytes {offset} to {offset + size} "
                f"of {len(self.data)}"
            )
        return bytes(self.data[offset : offset + size])

    def unpack(self, layout: str, offset: int, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.slice(offset, struct.calcsize(layout), what))

    def table(self, layout: str, offset: int, count: int, what: str) -> Iterator[tuple[Any, ...]]:
        return struct.iter_unpack(layout, self.slice(offset, count * struct.calcsize(layout), what))

    def text(self, offset: int, what: str) -> str:
        self.slice(offset, 1, what)
        end = self.data.find(0, offset, offset + MAX_NAME)
        if end < 0:
            refuse(f"it is corrupt: {what} does not end within {MAX_NAME} bytes")
        return self.data[offset:end].decode(errors="replace")

    def symbol(self, table: int, index: int) -> Symbol:
        return Symbol(*self.unpack("<IBBHQQ", table + 24 * index, "a symbol"))

    def relocations(self, offset: int, size: int) -> Iterator[Relocation]:
        return map(Relocation._make, self.table("<QIIq", offset, size // 24, "the relocations"))


class File(Bytes):
    """A file of the given kind for the given architecture, whose tables lie within it."""

    def __init__(self, data: bytes, kind: int, architecture: str) -> None:
        super().__init__(data)
        if len(data) > MAX_BYTES:
            refuse(f"it has {len(data)} bytes, and the limit is {MAX_BYTES}")
        if data[:4] != b"\x7fELF":
            refuse(f"it starts with {bytes(data[:4])!r}, so it is not an ELF shared library")
        if self.slice(4, 3, "the header") != b"\x02\x01\x01":
            refuse("it is not 64-bit little-endian ELF")
        found, machine, segments_at, sections_at, *sizes = self.unpack(
            "<16xHH12xQQ6xHHHH2x", 0, "the header"
        )
        segment_size, segment_count, section_size, section_count = sizes
        built_for = _MACHINES.get(machine, f"machine {machine}")
        if built_for != architecture:
            refuse(f"it was built for {built_for}, and this processor is {architecture}")
        if found != kind:
            wanted = "a shared library" if kind == SHARED_LIBRARY else "an object file"
            refuse(f"it has ELF type {found}, and {wanted} has {kind}")
        if (segment_count and segment_size != 56) or (section_count and section_size != 64):
            refuse("it is corrupt: its headers have the wrong size")
        segments = self.table("<IIQQQQQQ", segments_at, segment_count, "the segment table")
        sections = self.table("<IIQQQQIIQQ", sections_at, section_count, "the section table")
        self.segments = list(map(Segment._make, segments))
        self.sections = list(map(Section._make, sections))
