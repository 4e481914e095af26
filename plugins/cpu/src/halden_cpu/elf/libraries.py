"""Loads shared libraries, checking every table first. Linking runs none of their code."""

import ctypes
import mmap
import struct
from collections.abc import Iterator

from halden.backend import elf
from halden_cpu import libc
from halden_cpu.elf.files import MAX_BYTES, read, refuse
from halden_cpu.elf.image import Image

_EXECUTE, _WRITE = 1, 2
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _GNU_HASH = 1, 4, 5, 6, 0x6FFFFEF5
_INIT, _INIT_ARRAY, _INIT_ARRAY_SIZE = 12, 25, 27
#: The tags of the address and size of each table of relocations.
_RELOCATION_TABLES = (7, 8), (23, 2)
_IMPLICIT_ADDENDS, _PACKED_RELOCATIONS = 17, 36
_WEAK, _INDIRECT_FUNCTION = 2, 10
#: Relocations that add the library's own address, and those that add a symbol's.
_RELATIVE = {"x86_64": 8, "aarch64": 1027}
_SYMBOLIC = {"x86_64": (1, 6, 7), "aarch64": (257, 1025, 1026)}


class Library:
    """A library in memory. `contents` is a copy of it as linked, where reads can be checked."""

    def __init__(self, data: bytes, architecture: str) -> None:
        file = read(data, elf.SHARED_OBJECT, architecture)
        self._architecture = architecture
        self._segments = [each for each in file.segments if each.kind == elf.PT_LOAD]
        self._memory = _lay_out(file, self._segments)
        self.contents = elf.Bytes(self._memory)
        self._tags = self._read_tags(file)
        self._first = dict(reversed(self._tags))
        if not self._first.keys() >= {_STRINGS, _SYMBOLS}:
            refuse("it is corrupt: it has no dynamic symbols")
        if self._first.keys() & {_IMPLICIT_ADDENDS, _PACKED_RELOCATIONS}:
            refuse("it has REL or packed relocations; link it with plain RELA ones")
        #: The offset of each pointer to the library's own memory, and the offset that it holds.
        self.pointers: dict[int, int] = {}
        self.image = Image(len(self._memory))
        try:
            self._relocate()
            self.image.write(self._memory)
            self._protect()
        except BaseException:
            self.image.close()
            raise

    def _read_tags(self, file: elf.File) -> list[tuple[int, int]]:
        if any(each.kind == elf.PT_TLS for each in file.segments):
            refuse("it has thread-local variables, which this driver does not support")
        dynamic = next((each for each in file.segments if each.kind == elf.PT_DYNAMIC), None)
        if dynamic is None:
            refuse("it has no dynamic segment")
        count = dynamic.memory_size // 16
        tags = []
        for tag, value in self.contents.table("<QQ", dynamic.address, count, "the dynamic segment"):
            if tag == 0:
                break
            tags.append((tag, value))
        return tags

    def _name(self, offset: int) -> str:
        return self.contents.text(self._first[_STRINGS] + offset, "a name")

    def _relocate(self) -> None:
        base = self.image.address
        needed = [self._open(self._name(name)) for tag, name in self._tags if tag == _NEEDED]
        for address_tag, size_tag in _RELOCATION_TABLES:
            table, size = self._first.get(address_tag, 0), self._first.get(size_tag, 0)
            for offset, kind, symbol, addend in self.contents.relocations(table, size):
                if kind == _RELATIVE[self._architecture]:
                    value = base + addend
                elif kind in _SYMBOLIC[self._architecture]:
                    value = self._resolve(symbol, needed) + addend
                else:
                    refuse(f"it has a relocation of type {kind}, which this driver does not apply")
                self.contents.span(offset, 8, "a relocated pointer")
                struct.pack_into("<Q", self._memory, offset, value % 2**64)
                if 0 <= value - base < len(self._memory):
                    self.pointers[offset] = value - base

    @staticmethod
    def _open(name: str) -> ctypes.CDLL:
        try:
            return ctypes.CDLL(name)
        except (OSError, UnicodeError) as error:
            refuse(f"it needs the library {name!r}: {error}")

    def _resolve(self, index: int, needed: list[ctypes.CDLL]) -> int:
        symbol = self.contents.symbol(self._first[_SYMBOLS], index)
        name = self._name(symbol.name)
        if symbol.info & 15 == _INDIRECT_FUNCTION:
            refuse(f"{name!r} is an indirect function, which this driver does not support")
        if symbol.section:
            return self.image.address + symbol.value
        for library in needed:
            try:
                return ctypes.cast(library[name], ctypes.c_void_p).value or 0
            except AttributeError:
                continue
        address = libc.address_of(name)
        if address is None and symbol.info >> 4 != _WEAK:
            refuse(f"it needs the symbol {name!r}, which no loaded library has")
        return address or 0

    def _protect(self) -> None:
        self.image.protect(0, self.image.nbytes, mmap.PROT_READ)
        last_page, last_access = -1, 0
        for segment in self._segments:
            access = mmap.PROT_READ
            access |= mmap.PROT_EXEC if segment.flags & _EXECUTE else 0
            access |= mmap.PROT_WRITE if segment.flags & _WRITE else 0
            start, end = segment.address, segment.address + segment.memory_size
            self.image.protect(start, end, access)
            # Pages here may be larger than those that it was linked for.
            if start // mmap.PAGESIZE == last_page:
                self.image.protect(start, start + 1, access | last_access)
                access |= last_access if (end - 1) // mmap.PAGESIZE == last_page else 0
            last_page, last_access = (end - 1) // mmap.PAGESIZE, access

    def code_address(self, offset: int | None, what: str) -> int:
        """The address of a function, which must lie in the library's code."""
        for segment in self._segments:
            inside = offset is not None and 0 <= offset - segment.address < segment.file_size
            if offset is not None and inside and segment.flags & _EXECUTE:
                return self.image.address + offset
        refuse(f"it is corrupt: {what} is outside its code")

    def _symbol_indices(self) -> Iterator[int]:
        """Those that can be looked up. Only a hash table says how many there are."""
        if _HASH in self._first:
            yield from range(self.contents.unpack("<4xI", self._first[_HASH], "the hash table")[0])
        elif _GNU_HASH in self._first:
            table = self._first[_GNU_HASH]
            count, first, filters = self.contents.unpack("<3I4x", table, "the hash table")
            table += 16 + 8 * filters
            buckets = self.contents.table("<I", table, count, "the hash table")
            index = max(buckets, default=(0,))[0]
            yield from range(first, index)
            while index >= first:
                yield index
                link = table + 4 * (count + index - first)
                if self.contents.unpack("<I", link, "the hash table")[0] & 1:
                    break
                index += 1

    def find_function(self, name: str) -> int | None:
        for index in self._symbol_indices():
            symbol = self.contents.symbol(self._first[_SYMBOLS], index)
            if symbol.section and self._name(symbol.name) == name:
                return self.code_address(symbol.value, name)
        return None

    def initialisers(self) -> list[int]:
        """The functions that must run before any other."""
        offsets: list[int | None] = [self._first[_INIT]] if _INIT in self._first else []
        start, size = self._first.get(_INIT_ARRAY, 0), self._first.get(_INIT_ARRAY_SIZE, 0)
        self.contents.span(start, size, "the list of initialisers")
        offsets += [self.pointers.get(start + each) for each in range(0, size, 8)]
        return [self.code_address(offset, "an initialiser") for offset in offsets]


def _lay_out(file: elf.File, segments: list[elf.Segment]) -> bytearray:
    end = 0
    for segment in segments:
        if segment.address < end or segment.file_size > segment.memory_size:
            refuse("it is corrupt: its segments overlap")
        end = segment.address + segment.memory_size
    if not 0 < end <= MAX_BYTES:
        refuse(f"it asks for {end} bytes of memory, and the limit is {MAX_BYTES}")
    memory = bytearray(end)
    for segment in segments:
        data = file.span(segment.offset, segment.file_size, "a segment")
        memory[segment.address : segment.address + len(data)] = data
    return memory
