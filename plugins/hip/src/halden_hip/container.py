"""What HIP's loader needs of the ELF file around a code object, beyond its being whole.

HIP is handed a pointer with no length, and follows every offset that it finds.
"""

from __future__ import annotations

from collections.abc import Iterator

from halden.backend import InvalidExecutableError, elf
from halden.backend.elf import corrupt

_AMDGPU, _HSA_ABI = 224, 64
#: The ABI versions of code objects 4 and up.
_OLDEST_ABI = 2
_TABLES = (elf.SHT_SYMTAB, elf.SHT_DYNSYM, elf.SHT_RELA)
_MOST_ENTRIES = 1 << 20
_MOST_TABLES = 4096
_MOST_NOTES = 1024
_MOST_MAPPED_BYTES = 1 << 32


class Container:
    def __init__(self, data: bytes) -> None:
        self.file = _as_hip_sees(data)
        tables = [section for section in self.file.sections if section.kind in _TABLES]
        if sum(table.size for table in tables) > 24 * _MOST_ENTRIES:
            raise InvalidExecutableError(f"the code object has over {_MOST_ENTRIES} table entries")
        starts = self.file.segments_at, self.file.sections_at, *(table.offset for table in tables)
        if any(start % 8 for start in starts):
            corrupt("a table is misaligned")
        self.file.check()
        for segment in self.file.segments:
            _check_segment(segment)
        #: The symbols that the loader sees.
        self.symbols: dict[str, elf.Symbol] = {}
        for section in self.file.sections:
            self._check_section(section)
        # HIP 6 crashes on a file that has no section of this name.
        if all(self.file.name(section) != ".strtab" for section in self.file.sections):
            raise InvalidExecutableError(
                "the code object has no .strtab section, which HIP needs; it is corrupt, or was "
                "stripped"
            )

    def notes(self) -> Iterator[tuple[bytes, int, bytes]]:
        """The owner, type and content of each note."""
        spans = {(s.offset, s.size) for s in self.file.sections if s.kind == elf.SHT_NOTE}
        if spans != {(s.offset, s.file_size) for s in self.file.segments if s.kind == elf.PT_NOTE}:
            corrupt("its sections and segments disagree about its notes")
        left = _MOST_NOTES
        for start, size in sorted(spans):
            notes, position = elf.Bytes(self.file.span(start, size, "the notes")), 0
            while position < size:
                left -= 1
                if start % 4 or left < 0:
                    corrupt("a note is misplaced")
                owner_size, content_size, kind = notes.unpack("<III", position, "a note")
                owner = notes.span(position + 12, _round_up(owner_size), "a note")
                content = notes.span(position + 12 + len(owner), _round_up(content_size), "a note")
                position += 12 + len(owner) + len(content)
                yield bytes(owner[:owner_size]), kind, bytes(content[:content_size])

    def mapped(self, address: int, size: int) -> bytes:
        """The bytes that the loader puts at an address."""
        for segment in self.file.segments:
            start = address - segment.address
            if segment.kind == elf.PT_LOAD and 0 <= start <= segment.file_size - size:
                return bytes(self.file.span(segment.offset + start, size, "a segment"))
        corrupt(f"nothing is loaded at address {address:#x}")

    def _check_section(self, section: elf.Section) -> None:
        if section.kind == elf.SHT_NULL:
            self.file.content(section)
        if section.size > _MOST_MAPPED_BYTES:
            corrupt("a section's header is malformed")
        if section.kind == elf.SHT_NOTE and section.alignment != 4:
            corrupt("a note is misaligned")
        if section.kind == elf.SHT_DYNSYM:
            for symbol in self.file.symbols(section):
                if name := self.file.string(section.link, symbol.name):
                    self._check_symbol(symbol)
                    self.symbols[name] = symbol
        if section.kind == elf.SHT_RELA:
            for relocation in self.file.relocations_in(section):
                self.mapped(relocation.offset, 4)

    def _check_symbol(self, symbol: elf.Symbol) -> None:
        if 0 < symbol.section < elf.SHN_LORESERVE:
            home = self.file.sections[symbol.section]
            if not home.address <= symbol.value <= home.address + home.size - symbol.size:
                corrupt("a symbol lies outside its section")


def _as_hip_sees(data: bytes) -> elf.File:
    """The file, ending where HIP takes it to: with the section or table that starts last."""
    file = elf.File(data)
    if (file.machine, file.os_abi) != (_AMDGPU, _HSA_ABI):
        raise InvalidExecutableError(
            f"the ELF file is not a code object for AMD GPUs (its machine is {file.machine}, and "
            f"its OS ABI {file.os_abi})"
        )
    if file.kind != elf.SHARED_OBJECT:
        raise InvalidExecutableError("the code object is not linked; run ld.lld -shared on it")
    if file.abi_version < _OLDEST_ABI:
        raise InvalidExecutableError(
            f"code object version {file.abi_version + 2} is too old; rebuild it as 4 or newer"
        )
    if (file.version, file.header_size) != (1, 64):
        corrupt("its header is malformed")
    segments, sections = len(file.segments), len(file.sections)
    if not (0 < segments <= _MOST_TABLES and 0 < sections <= _MOST_TABLES):
        corrupt(f"it has {segments} segments and {sections} sections")
    if any(file.sections[0]):
        corrupt("its first section is not empty")
    start, end = file.sections_at, file.sections_at + 64 * sections
    for section in file.sections:
        if section.offset > start:
            start = section.offset
            end = start + (0 if section.kind == elf.SHT_NOBITS else section.size)
    return elf.File(file.span(0, end, "a section"))


def _check_segment(segment: elf.Segment) -> None:
    end = segment.address + segment.memory_size
    if segment.file_size > segment.memory_size or end > _MOST_MAPPED_BYTES:
        corrupt("a segment has an impossible size")
    if segment.alignment.bit_count() > 1 or segment.alignment > _MOST_MAPPED_BYTES:
        corrupt("a segment has an impossible alignment")


def _round_up(size: int) -> int:
    return (size + 3) & ~3
