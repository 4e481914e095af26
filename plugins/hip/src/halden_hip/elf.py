"""Reads the ELF container of a code object, and proves that all of it lies within the file.

HIP is handed a pointer with no length, and follows every offset that it finds.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from halden.backend import InvalidExecutableError

MAGIC = b"\x7fELF"
MOST_BYTES = 1 << 30

_HEADER = struct.Struct("<4sBBBBB7xHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_NOTE = struct.Struct("<III")

_AMDGPU, _HSA_ABI, _SHARED_OBJECT = 224, 64, 3
#: The ABI versions of code objects 4 and up.
_OLDEST_ABI = 2
_LOAD, _NOTE_SEGMENT = 1, 4
_SYMTAB, _STRTAB, _RELA, _NOTE_SECTION, _NOBITS, _DYNSYM = 2, 3, 4, 7, 8, 11
_RESERVED_SECTIONS = 0xFF00
_MOST_ENTRIES = 1 << 20
_MOST_TABLES = 4096
_MOST_NOTES = 1024
_MOST_NAME_BYTES = 1 << 16
_MOST_MAPPED_BYTES = 1 << 32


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

    @property
    def end(self) -> int:
        return self.offset + self.size


class Symbol(NamedTuple):
    name: int
    info: int
    visibility: int
    section: int
    address: int
    size: int


def corrupt(reason: str) -> NoReturn:
    raise InvalidExecutableError(f"the code object is truncated or corrupt: {reason}")


class Elf:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._entries_left = _MOST_ENTRIES
        self._read_header()
        for segment in self.segments:
            self._check_segment(segment)
        for section in self.sections[1:]:
            if section.kind != _NOBITS:
                self._check_span(section.offset, section.size, "a section")
        #: The symbols that the loader sees.
        self.symbols: dict[bytes, Symbol] = {}
        for section in self.sections:
            self._check_section(section)
        self._check_required_sections()

    def notes(self) -> Iterator[tuple[bytes, int, bytes]]:
        """The owner, type and content of each note."""
        spans = {(s.offset, s.size) for s in self.sections if s.kind == _NOTE_SECTION}
        if spans != {(s.offset, s.file_size) for s in self.segments if s.kind == _NOTE_SEGMENT}:
            corrupt("its sections and segments disagree about its notes")
        left = _MOST_NOTES
        for position, size in sorted(spans):
            end = position + size
            while position < end:
                left -= 1
                if position % 4 or position + _NOTE.size > end or left < 0:
                    corrupt("a note is misplaced")
                owner_size, content_size, kind = _NOTE.unpack_from(self._data, position)
                owner = position + _NOTE.size
                content = owner + _round_up(owner_size)
                position = content + _round_up(content_size)
                if position > end:
                    corrupt("a note runs past its section")
                name = self._data[owner : owner + min(owner_size, _MOST_NAME_BYTES)]
                yield name, kind, self._data[content : content + content_size]

    def mapped(self, address: int, size: int) -> bytes:
        """The bytes that the loader puts at an address."""
        for segment in self.segments:
            start = address - segment.address
            if segment.kind == _LOAD and 0 <= start <= segment.file_size - size:
                return self._data[segment.offset + start : segment.offset + start + size]
        corrupt(f"nothing is loaded at address {address:#x}")

    def _read_header(self) -> None:
        self._check_span(0, _HEADER.size, "the header")
        (
            _, bits, order, version, os_abi, abi_version, kind, machine, file_version, _,
            segments_at, sections_at, self.flags, header_size, segment_size, segments,
            section_size, sections, self._names,
        ) = _HEADER.unpack_from(self._data)  # fmt: skip
        if (bits, order, machine, os_abi) != (2, 1, _AMDGPU, _HSA_ABI):
            raise InvalidExecutableError(
                f"the ELF file is not a code object for AMD GPUs (its machine is {machine}, and "
                f"its OS ABI {os_abi})"
            )
        if kind != _SHARED_OBJECT:
            raise InvalidExecutableError("the code object is not linked; run ld.lld -shared on it")
        if abi_version < _OLDEST_ABI:
            raise InvalidExecutableError(
                f"code object version {abi_version + 2} is too old; rebuild it as 4 or newer"
            )
        sizes = header_size, segment_size, section_size
        if (version, file_version) != (1, 1) or sizes != (64, _SEGMENT.size, _SECTION.size):
            corrupt("its header is malformed")
        if not (0 < segments <= _MOST_TABLES and self._names < sections <= _MOST_TABLES):
            corrupt(f"it has {segments} segments and {sections} sections")
        self.segments = [Segment(*row) for row in self._table(_SEGMENT, segments_at, segments)]
        self.sections = [Section(*row) for row in self._table(_SECTION, sections_at, sections)]
        if any(self.sections[0]):
            corrupt("its first section is not empty")

        # HIP takes the file to end with whichever of these starts last.
        start, end = sections_at, sections_at + sections * _SECTION.size
        for section in self.sections:
            if section.offset > start:
                start = section.offset
                end = start + (0 if section.kind == _NOBITS else section.size)
        self._check_span(0, end, "a section")
        self._data = self._data[:end]
        self._check_span(sections_at, sections * _SECTION.size, "the section table")
        self._check_span(segments_at, segments * _SEGMENT.size, "the segment table")

    def _check_span(self, offset: int, size: int, what: str) -> None:
        if offset + size > len(self._data):
            corrupt(f"{what} ends at byte {offset + size} of {len(self._data)}")

    def _table(self, row: struct.Struct, offset: int, count: int) -> Iterator[tuple[int, ...]]:
        self._check_span(offset, count * row.size, "a table")
        self._entries_left -= count
        if self._entries_left < 0:
            raise InvalidExecutableError(f"the code object has over {_MOST_ENTRIES} table entries")
        if offset % 8:
            corrupt("a table is misaligned")
        return row.iter_unpack(self._data[offset : offset + count * row.size])

    def _entries(self, row: struct.Struct, section: Section) -> Iterator[tuple[int, ...]]:
        if section.entry_size != row.size or section.size % row.size:
            corrupt("a table has entries of the wrong size")
        return self._table(row, section.offset, section.size // row.size)

    def _check_segment(self, segment: Segment) -> None:
        self._check_span(segment.offset, segment.file_size, "a segment")
        end = segment.address + segment.memory_size
        if segment.file_size > segment.memory_size or end > _MOST_MAPPED_BYTES:
            corrupt("a segment has an impossible size")
        if segment.alignment.bit_count() > 1 or segment.alignment > _MOST_MAPPED_BYTES:
            corrupt("a segment has an impossible alignment")

    def _check_section(self, section: Section) -> None:
        self._string(self._names, section.name)
        if section.link >= len(self.sections) or section.size > _MOST_MAPPED_BYTES:
            corrupt("a section's header is malformed")
        if section.kind == _STRTAB and (not section.size or self._data[section.end - 1]):
            corrupt("a table of names is not terminated")
        if section.kind == _NOTE_SECTION and section.alignment != 4:
            corrupt("a note is misaligned")
        if section.kind in (_SYMTAB, _DYNSYM):
            for row in self._entries(_SYMBOL, section):
                symbol = Symbol(*row)
                name = self._string(section.link, symbol.name)
                if len(self.sections) <= symbol.section < _RESERVED_SECTIONS:
                    corrupt("a symbol is in no section")
                if section.kind == _DYNSYM and name:
                    self._check_symbol(symbol)
                    self.symbols[name] = symbol
        if section.kind == _RELA:
            symbols = self.sections[section.link].size // _SYMBOL.size
            for address, _, symbol_index, _ in self._entries(_RELOCATION, section):
                if symbol_index >= max(symbols, 1):
                    corrupt("a relocation names no symbol")
                self.mapped(address, 4)

    def _check_required_sections(self) -> None:
        """HIP 6 crashes on a file that has no section of this name."""
        if all(self._string(self._names, s.name) != b".strtab" for s in self.sections):
            raise InvalidExecutableError(
                "the code object has no .strtab section, which HIP needs; it is corrupt, or was "
                "stripped"
            )

    def _check_symbol(self, symbol: Symbol) -> None:
        if 0 < symbol.section < _RESERVED_SECTIONS:
            home = self.sections[symbol.section]
            if not home.address <= symbol.address <= home.address + home.size - symbol.size:
                corrupt("a symbol lies outside its section")

    def _string(self, table: int, offset: int) -> bytes:
        section = self.sections[table]
        start = section.offset + offset
        limit = min(section.end, start + _MOST_NAME_BYTES)
        end = self._data.find(b"\0", start, limit) if section.kind == _STRTAB else -1
        if end < 0:
            corrupt("a name lies outside its table")
        return self._data[start:end]


def _round_up(size: int) -> int:
    return (size + 3) & ~3
