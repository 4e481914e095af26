"""A reader of 64-bit little-endian ELF, which holds the machine code of CPUs and of most GPUs.

Any bytes may be given to it. A read that would leave them raises `InvalidExecutableError`.
"""

import functools
import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, NoReturn

from halden.errors import InvalidExecutableError

MAGIC = b"\x7fELF"
#: Values of `File.kind`.
RELOCATABLE, SHARED_OBJECT = 1, 3
#: Values of `Segment.kind`.
PT_LOAD, PT_DYNAMIC, PT_NOTE, PT_TLS = 1, 2, 4, 7
#: Values of `Section.kind`.
SHT_NULL, SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA = range(5)
SHT_NOTE, SHT_NOBITS, SHT_REL, SHT_DYNSYM = 7, 8, 9, 11
#: A `Symbol.section` from here on has a special meaning, and is no section's number.
SHN_LORESERVE = 0xFF00

_INFO_IS_SECTION = 0x40
_MOST_NAME_BYTES = 1 << 16
_SEGMENT, _SECTION, _SYMBOL, _RELA, _REL = "<IIQQQQQQ", "<IIQQQQIIQQ", "<IBBHQQ", "<QIIq", "<QII"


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
    visibility: int
    section: int
    value: int
    size: int


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int = 0


def corrupt(reason: str) -> NoReturn:
    raise InvalidExecutableError(f"the binary is truncated or corrupt: {reason}")


class Bytes:
    """Bytes whose every read is checked. `what` names the thing that is read, for the error."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self.data = memoryview(data)

    def span(self, offset: int, size: int, what: str) -> memoryview:
        if not 0 <= offset <= offset + size <= len(self.data):
            corrupt(f"{what} takes bytes {offset} to {offset + size} of {len(self.data)}")
        return self.data[offset : offset + size]

    def unpack(self, layout: str, offset: int, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.span(offset, struct.calcsize(layout), what))

    def table(self, layout: str, offset: int, count: int, what: str) -> Iterator[tuple[Any, ...]]:
        return struct.iter_unpack(layout, self.span(offset, count * struct.calcsize(layout), what))

    def text(self, offset: int, what: str) -> str:
        """The string that starts there and ends at a NUL."""
        self.span(offset, 1, what)
        for most in (256, _MOST_NAME_BYTES):
            text, end, _ = bytes(self.data[offset : offset + most]).partition(b"\0")
            if end:
                return text.decode(errors="replace")
        corrupt(f"{what} does not end within {_MOST_NAME_BYTES} bytes")

    def symbol(self, table: int, index: int) -> Symbol:
        return Symbol(*self.unpack(_SYMBOL, table + 24 * index, "a symbol"))

    def relocations(self, offset: int, size: int) -> Iterator[Relocation]:
        """A table of relocations that have addends."""
        return map(Relocation._make, self.table(_RELA, offset, size // 24, "the relocations"))


class File(Bytes):
    """An ELF file. Only its header is read at once, so that a caller can first check `machine`."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        super().__init__(data)
        if self.data[:4] != MAGIC:
            start = bytes(self.data[:4])
            raise InvalidExecutableError(f"the binary starts with {start!r}, so it is not ELF")
        if self.unpack("3B", 4, "the header") != (2, 1, 1):
            raise InvalidExecutableError("the binary is not 64-bit little-endian ELF")
        (
            self.os_abi, self.abi_version, self.kind, self.machine, self.version,
            self.segments_at, self.sections_at, self.flags, self.header_size,
            segment_size, self._segment_count, section_size, self._section_count, self._names,
        ) = self.unpack("<7xBB7xHHI8xQQI6H", 0, "the header")  # fmt: skip
        odd_segments = self._segment_count and segment_size != 56
        if odd_segments or (self._section_count and section_size != 64):
            corrupt("its headers have the wrong size")

    @functools.cached_property
    def segments(self) -> list[Segment]:
        rows = self.table(_SEGMENT, self.segments_at, self._segment_count, "the segment table")
        return list(map(Segment._make, rows))

    @functools.cached_property
    def sections(self) -> list[Section]:
        rows = self.table(_SECTION, self.sections_at, self._section_count, "the section table")
        return list(map(Section._make, rows))

    def content(self, section: Section) -> memoryview:
        return self.span(section.offset, section.size, "a section")

    def name(self, section: Section) -> str:
        return self.string(self._names, section.name)

    def string(self, table: int, offset: int) -> str:
        """A string of the section with that number, which for a symbol is its table's `link`."""
        return Bytes(self.content(self._linked(table, SHT_STRTAB))).text(offset, "a name")

    def symbols(self, section: Section) -> Iterator[Symbol]:
        return map(Symbol._make, self._entries(_SYMBOL, section))

    def relocations_in(self, section: Section) -> Iterator[Relocation]:
        layout = _RELA if section.kind == SHT_RELA else _REL
        return (Relocation(*row) for row in self._entries(layout, section))

    def check(self, unstored: Collection[int] = ()) -> None:
        """Proves that every offset and number in the tables points into the file.

        A vendor's loader takes an address and no length, and follows whatever it finds.
        `unstored` holds the vendor's kinds of section that take no room, like `SHT_NOBITS`.
        """
        for segment in self.segments:
            self.span(segment.offset, segment.file_size, "a segment")
        stored = [s for s in self.sections if s.kind not in (SHT_NULL, SHT_NOBITS, *unstored)]
        # Cubins name some bytes twice. More than that could make these checks quadratic.
        if sum(len(self.content(section)) for section in stored) > 2 * len(self.data):
            corrupt("the sections are larger than the file")
        names = self._linked(self._names, SHT_STRTAB)
        for section in self.sections:
            if section.name >= names.size:
                corrupt("a section's name is out of range")
            self._check_section(section)

    def _check_section(self, section: Section) -> None:
        linked = self._linked(section.link)
        if section.flags & _INFO_IS_SECTION or section.kind in (SHT_REL, SHT_RELA):
            self._linked(section.info)
        if section.alignment.bit_count() > 1:
            corrupt("a section's alignment is no power of two")
        if section.kind == SHT_STRTAB and bytes(self.content(section)[-1:]) != b"\0":
            corrupt("a table of strings has no end")
        if section.kind in (SHT_SYMTAB, SHT_DYNSYM):
            self._linked(section.link, SHT_STRTAB)
            for symbol in self.symbols(section):
                if symbol.name >= linked.size:
                    corrupt("a symbol's name is out of range")
                if len(self.sections) <= symbol.section < SHN_LORESERVE:
                    corrupt("a symbol is in no section")
        if section.kind in (SHT_REL, SHT_RELA):
            count = linked.size // 24 if linked.kind in (SHT_SYMTAB, SHT_DYNSYM) else 0
            if any(each.symbol >= max(count, 1) for each in self.relocations_in(section)):
                corrupt("a relocation names no symbol")

    def _linked(self, number: int, kind: int | None = None) -> Section:
        if number >= len(self.sections) or kind not in (None, self.sections[number].kind):
            corrupt("a section that another needs is missing, or of the wrong type")
        return self.sections[number]

    def _entries(self, layout: str, section: Section) -> Iterator[tuple[Any, ...]]:
        size = struct.calcsize(layout)
        if section.entry_size != size or section.size % size:
            corrupt("a table has entries of the wrong size")
        return struct.iter_unpack(layout, self.content(section))
