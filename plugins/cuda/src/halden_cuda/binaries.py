"""Recognises PTX, cubins and fatbins, and checks that they are whole.

The driver is given an address and no length, and follows whatever offsets it finds there. Each
offset is therefore checked here first. The driver reports a kernel's parameters, but not the
group size or the alignment that it was built for, so those are read here too.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs

from halden.backend import InvalidExecutableError, Triple
from halden_cuda.target import Target

MAX_BYTES = 1 << 30


@attrs.frozen
class Hint:
    """What a kernel was built for. Unless `exact`, a smaller group may run it."""

    group_size: Triple | None = None
    exact: bool = False
    alignment: int = 1


def inspect(data: bytes, gpu: Target) -> dict[str, Hint]:
    """Hints by kernel name. Raises `InvalidExecutableError` unless `gpu` could load `data`."""
    if len(data) > MAX_BYTES:
        raise InvalidExecutableError(f"the binary has {len(data)} bytes; the limit is {MAX_BYTES}")
    if data.startswith(_ELF_MAGIC):
        target, hints, _ = _cubin(memoryview(data))
    elif data.startswith(_FATBIN_MAGIC):
        return _fatbin(memoryview(data), gpu)
    elif _PTX_START.match(data):
        target, hints = _ptx(data)
    else:
        raise InvalidExecutableError(
            f"the binary is not PTX, a cubin or a fatbin: it starts with {data[:8]!r}"
        )
    if not target.fitness(gpu):
        raise _wrong_architecture([target], gpu)
    return hints


def registers(image: bytes) -> int | None:
    """The most registers that a function of a cubin uses. PTX has no such figure."""
    return _cubin(memoryview(image)).registers if image.startswith(_ELF_MAGIC) else None


def _wrong_architecture(targets: list[Target], gpu: Target) -> InvalidExecutableError:
    names = ", ".join(sorted({str(target) for target in targets})) or "no GPU"
    return InvalidExecutableError(
        f"the binary was built for {names}, but the device is {gpu}; "
        f"build it for {gpu}, or as PTX for that or an older architecture"
    )


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise InvalidExecutableError(f"the binary is truncated or corrupt: {fault}")


def _span(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    _require(offset + size <= len(data), f"{what} ends at byte {offset + size} of {len(data)}")
    return data[offset : offset + size]


def _unpack(layout: str, data: memoryview, offset: int, what: str) -> tuple[Any, ...]:
    return struct.unpack(layout, _span(data, offset, struct.calcsize(layout), what))


def _rows(layout: str, data: memoryview, what: str) -> Iterator[tuple[Any, ...]]:
    _require(len(data) % struct.calcsize(layout) == 0, f"{what} ends within an entry")
    return struct.iter_unpack(layout, data)


# PTX. Possessive quantifiers keep each search linear in the length of the text.

_PTX_COMMENT = rb"//[^\n]*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/)?"
_PTX_START = re.compile(rb"(?:\s++|" + _PTX_COMMENT + rb")*+\.version\s")
_PTX_IGNORED = re.compile(rb'"[^"\n]*+"?|' + _PTX_COMMENT)
_PTX_TARGET = re.compile(rb"\.target\s++(?:sm|compute)_(\d{2,3})")
_PTX_ENTRY = re.compile(rb"\.entry\s++([\w$%]++)([^{]*+)")
_PTX_GROUP = re.compile(rb"\.(max|req)ntid\s++(\w{1,12}+(?:\s*+,\s*+\w{1,12}+){0,2})")
_PTX_ALIGNMENT = re.compile(rb"\.ptr\s*+(?:\.global\s*+)?\.align\s++(\d{1,4})")


def _ptx(data: bytes) -> tuple[Target, dict[str, Hint]]:
    text = data.rstrip(b"\0")
    _require(b"\0" not in text, "the PTX holds a NUL byte")
    text = _PTX_IGNORED.sub(b" ", text)
    target = _PTX_TARGET.search(text)
    if target is None:
        raise InvalidExecutableError("the PTX has no .target directive")
    _require(text.count(b"{") == text.count(b"}"), "the braces of the PTX do not match")
    hints = {}
    for entry in _PTX_ENTRY.finditer(text):
        _require(entry.end() < len(text), "a kernel of the PTX has no body")
        hint = Hint(alignment=max([1, *map(int, _PTX_ALIGNMENT.findall(entry[2]))]))
        if group := _PTX_GROUP.search(entry[2]):
            x, y, z, *_ = *map(_ptx_integer, group[2].split(b",")), 1, 1
            hint = attrs.evolve(hint, group_size=(x, y, z), exact=group[1] == b"req")
        hints[entry[1].decode()] = hint
    return Target(int(target[1]), ptx=True), hints


def _ptx_integer(text: bytes) -> int:
    text = text.strip().removesuffix(b"U")
    try:
        return int(text, 8 if text.startswith(b"0") and text.isdigit() else 0)
    except ValueError:
        raise InvalidExecutableError(f"the PTX gives {text!r} as a group size") from None


# Cubins

_ELF_MAGIC = b"\x7fELF"
_EM_CUDA = 190
_SYMTAB, _STRTAB, _RELA, _REL, _NV_INFO = 2, 3, 4, 9, 0x70000000
#: Sections that take no room in the file: NOBITS, and CUDA's global, local and shared memory.
_UNSTORED = {0, 8, 0x70000007, 0x70000009, 0x7000000A, 0x70000015}
_INFO_IS_SECTION = 0x40
_FIRST_RESERVED_SECTION = 0xFF00
#: Records of a kernel's ".nv.info" section. Only those of the sized format have a payload.
_SIZED_FORMAT, _MAX_THREADS, _REQUIRED_THREADS, _PARAMETER = 4, 0x05, 0x10, 0x17
#: A record of the module's own ".nv.info" section, one for each function.
_REGISTER_COUNT = 0x2F
_KERNEL_INFO = b".nv.info."


class _Section(NamedTuple):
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


class _Cubin(NamedTuple):
    target: Target
    hints: dict[str, Hint]
    registers: int


def _cubin(data: memoryview) -> _Cubin:
    header = _unpack("<4s5B7xHHI3QI6H", data, 0, "the ELF header")
    magic, width, order, _, _, abi, _, machine, _, _, segments_at, sections_at, flags = header[:13]
    _, segment_size, segment_count, section_size, section_count, names_index = header[13:]
    if (magic, width, order, machine) != (_ELF_MAGIC, 2, 1, _EM_CUDA):
        raise InvalidExecutableError(
            f"the binary is an ELF file for machine {machine}, not a 64-bit cubin ({_EM_CUDA})"
        )
    _require(section_size == 64, "section headers have the wrong size")
    _require(segment_size == 56 or not segment_count, "program headers have the wrong size")
    segments = _span(data, segments_at, 56 * segment_count, "the table of segments")
    for offset, size in _rows("<8xQ16xQ16x", segments, "the table of segments"):
        _span(data, offset, size, "a segment")
    table = _span(data, sections_at, 64 * section_count, "the table of sections")
    sections = [_Section(*row) for row in _rows("<2I4Q2I2Q", table, "the table of sections")]
    stored = sum(section.size for section in sections if section.kind not in _UNSTORED)
    # Newer GPUs' cubins name some bytes twice. More than that could make the checks quadratic.
    _require(stored <= 2 * len(data), "the sections are larger than the file")
    contents = [
        data[:0] if s.kind in _UNSTORED else _span(data, s.offset, s.size, "a section")
        for s in sections
    ]
    for section, content in zip(sections, contents, strict=True):
        _check_section(section, content, sections)
    _require(names_index < section_count, "the section of names is missing")
    _require(sections[names_index].kind == _STRTAB, "the section of names has the wrong type")
    names = bytes(contents[names_index])
    hints, unread, counts = {}, len(names), [0]
    for section, content in zip(sections, contents, strict=True):
        _require(section.name < len(names), "a section's name is out of range")
        if section.kind == _NV_INFO:
            records = list(_records(content))
            counts += [
                _unpack("<4xI", r, 0, "a count")[0] for k, r in records if k == _REGISTER_COUNT
            ]
            hint = _hint(records)
            if names.startswith(_KERNEL_INFO, section.name):
                start = section.name + len(_KERNEL_INFO)
                name = names[start : names.index(0, start)]
                unread -= len(name)
                _require(unread >= 0, "the names of kernels overlap")
                hints[name.decode(errors="replace")] = hint
    # CUDA 13 moved the architecture from the first byte of the flags to the second.
    return _Cubin(Target(flags >> (8 if abi >= 8 else 0) & 0xFF), hints, max(counts))


def _check_section(section: _Section, content: memoryview, sections: list[_Section]) -> None:
    _require(section.link < len(sections), "a section links to one that is missing")
    if section.flags & _INFO_IS_SECTION or section.kind in (_REL, _RELA):
        _require(section.info < len(sections), "a section belongs to one that is missing")
    _require(section.alignment.bit_count() <= 1, "a section's alignment is no power of two")
    linked = sections[section.link]
    if section.kind == _STRTAB:
        _require(bytes(content[-1:]) == b"\0", "a table of strings has no end")
    elif section.kind == _SYMTAB:
        _require(linked.kind == _STRTAB and section.entry_size == 24, "the symbols are misplaced")
        for name, home in _rows("<I2xH16x", content, "the table of symbols"):
            _require(name < linked.size, "a symbol's name is out of range")
            _require(not len(sections) <= home < _FIRST_RESERVED_SECTION, "a symbol has no section")
    elif section.kind in (_REL, _RELA):
        layout = "<Q4xI8x" if section.kind == _RELA else "<Q4xI"
        _require(linked.kind == _SYMTAB, "relocations have no symbols")
        _require(section.entry_size == struct.calcsize(layout), "relocations have the wrong size")
        for offset, symbol in _rows(layout, content, "a table of relocations"):
            _require(symbol < linked.size // 24, "a relocation's symbol is missing")
            _require(offset < sections[section.info].size, "a relocation is out of range")


def _records(records: memoryview) -> Iterator[tuple[int, memoryview]]:
    position = 0
    while position < len(records):
        form, attribute, size = _unpack("<BBH", records, position, "a kernel's attribute")
        position += 4
        _require(1 <= form <= _SIZED_FORMAT, "a kernel's attribute has an unknown format")
        if form == _SIZED_FORMAT:
            yield attribute, _span(records, position, size, "a kernel's attribute")
            position += size


def _hint(records: list[tuple[int, memoryview]]) -> Hint:
    hint = Hint()
    for attribute, payload in records:
        if attribute in (_MAX_THREADS, _REQUIRED_THREADS):
            x, y, z = _unpack("<3I", payload, 0, "a group size")
            hint = attrs.evolve(hint, group_size=(x, y, z), exact=attribute == _REQUIRED_THREADS)
        elif attribute == _PARAMETER:
            (log_alignment,) = _unpack("<8xB3x", payload, 0, "a parameter")
            hint = attrs.evolve(hint, alignment=max(hint.alignment, 1 << log_alignment))
    return hint


# Fatbins

_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_FATBIN_PTX, _FATBIN_CUBIN = 1, 2
_FATBIN_ENTRY = "<H2xIQII4xI2I16xQ"


def _fatbin(data: memoryview, gpu: Target) -> dict[str, Hint]:
    """Only the driver unpacks compressed images, so they are checked for length alone."""
    header_size, size = _unpack("<6xHQ", data, 0, "the fatbin's header")
    _require(header_size == 16, "the fatbin's header has the wrong size")
    rest = _span(data, header_size, size, "the fatbin")
    images: list[tuple[Target, dict[str, Hint]]] = []
    while rest:
        fields = _unpack(_FATBIN_ENTRY, rest, 0, "an image's header")
        kind, start, size, packed, options_at, architecture, name_at, name_size, unpacked = fields
        _require(start >= struct.calcsize(_FATBIN_ENTRY), "an image's header is too short")
        _require(max(options_at, name_at + name_size) <= start, "an image's header overflows")
        image = _span(rest, start, size, "an image")
        _require(packed <= size and unpacked <= MAX_BYTES, "an image has the wrong size")
        rest = rest[start + size :]
        if kind == _FATBIN_CUBIN:
            images.append((Target(architecture), {} if packed else _cubin(image).hints))
        elif kind == _FATBIN_PTX:
            images.append((Target(architecture, ptx=True), {} if packed else _ptx(bytes(image))[1]))
    if not any(target.fitness(gpu) for target, _ in images):
        raise _wrong_architecture([target for target, _ in images], gpu)
    # The image that the driver will choose comes last, and so has the last word.
    images.sort(key=lambda image: image[0].fitness(gpu))
    return {name: hint for _, hints in images for name, hint in hints.items()}
