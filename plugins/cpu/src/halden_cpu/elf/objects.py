"""Links the objects that `codegen.llvm` makes: code and constants, which may call the C library."""

import itertools
import mmap
import struct

from halden.backend import elf
from halden_cpu import libc
from halden_cpu.elf.files import MAX_BYTES, read, refuse
from halden_cpu.elf.image import Image

_LOADED = 2
_GLOBAL = 1
#: Jumps to the address in the 8 bytes that follow it.
_STUBS = {
    "x86_64": b"\xff\x25\x02\x00\x00\x00\xcc\xcc",  # jmp *2(%rip)
    "aarch64": struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, 8; br x16
}
_X86_PC32, _X86_PLT32 = 2, 4
_ARM_PREL32, _ARM_PAGE, _ARM_JUMP26, _ARM_CALL26 = 261, 275, 282, 283
#: Relocations that take an address's low 12 bits, with the shift that the access size implies.
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def link(data: bytes, architecture: str) -> tuple[bytearray, dict[str, int]]:
    """Code that runs at any page boundary, and the offset of each global symbol in it."""
    file = read(data, elf.RELOCATABLE, architecture)
    code = bytearray()
    starts: dict[int, int] = {}
    for number, section in enumerate(file.sections):
        if section.kind == elf.SHT_PROGBITS and section.flags & _LOADED:
            if section.alignment > mmap.PAGESIZE or len(code) + section.size > MAX_BYTES:
                refuse("it is corrupt: a section is too large")
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[number] = len(code)
            code += file.content(section)

    symbols = next((each for each in file.sections if each.kind == elf.SHT_SYMTAB), None)
    if symbols is None:
        refuse("it is corrupt: it has no symbol table")
    places: dict[int, int] = {}
    exports: dict[str, int] = {}
    for index, symbol in itertools.islice(enumerate(file.symbols(symbols)), 1, None):
        name = file.string(symbols.link, symbol.name)
        if symbol.section in starts and symbol.value <= file.sections[symbol.section].size:
            places[index] = starts[symbol.section] + symbol.value
            if symbol.info >> 4 == _GLOBAL:
                exports[name] = places[index]
        elif symbol.section == 0:
            address = libc.address_of(name) or refuse(f"the C library has no {name!r}")
            code += bytes(-len(code) % 16)
            places[index] = len(code)
            code += _STUBS[architecture] + struct.pack("<Q", address)

    for section in file.sections:
        if section.kind == elf.SHT_RELA and section.info in starts:
            _relocate(file, section, code, starts[section.info], places)
    return code, exports


def _relocate(
    file: elf.File, table: elf.Section, code: bytearray, start: int, places: dict[int, int]
) -> None:
    for offset, kind, symbol, addend in file.relocations_in(table):
        if symbol not in places or offset + 4 > file.sections[table.info].size:
            refuse("it is corrupt: a relocation is out of range")
        place, value = start + offset, places[symbol] + addend
        (bits,) = struct.unpack_from("<I", code, place)
        if kind in (_X86_PC32, _X86_PLT32, _ARM_PREL32):
            bits = (value - place) & 0xFFFFFFFF
        elif kind in (_ARM_JUMP26, _ARM_CALL26) and abs(value - place) < 1 << 27:
            bits |= (value - place) >> 2 & 0x3FFFFFF
        elif kind == _ARM_PAGE:
            pages = (value >> 12) - (place >> 12)
            bits |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        elif kind in _ARM_LOW_BITS:
            bits |= (value & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
        else:
            refuse(f"it has a relocation of type {kind}, which this driver does not apply")
        struct.pack_into("<I", code, place, bits)


def load_object(data: bytes, architecture: str) -> tuple[Image, dict[str, int]]:
    """The object, ready to run, and the address of each global symbol."""
    code, exports = link(data, architecture)
    image = Image(len(code))
    try:
        image.write(code)
        image.protect(0, image.nbytes, mmap.PROT_READ | mmap.PROT_EXEC)
    except BaseException:
        image.close()
        raise
    return image, {name: image.address + offset for name, offset in exports.items()}
