"""Recognises PTX, cubins and fatbins, and checks that they are whole.

The driver is given an address and no length, and follows whatever offsets it finds there. Each
offset is therefore checked here first. The driver reports a kernel's parameters, but not the
group size or the alignment that it was built for, so those are read here too.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from halden.backend import InvalidExecutableError, Triple, elf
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
    if data.startswith(elf.MAGIC):
        target, hints, *_ = _cubin(memoryview(data))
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
    return _cubin(memoryview(image)).registers if image.startswith(elf.MAGIC) else None


def frame_bytes(image: bytes) -> int:
    """The largest stack frame of a cubin, which holds the registers that spilled. PTX has none."""
    return _cubin(memoryview(image)).frame_bytes if image.startswith(elf.MAGIC) else 0


def _wrong_architecture(targets: list[Target], gpu: Target) -> InvalidExecutableError:
    names = ", ".join(sorted({str(target) for target in targets})) or "no GPU"
    return InvalidExecutableError(
        f"the binary was built for {names}, but the device is {gpu}; "
        f"build it for {gpu}, or as PTX for that or an older architecture"
    )


def _require(condition: object, fault: str) -> None:
    if not condition:
        elf.corrupt(fault)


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

_EM_CUDA = 190
_NV_INFO = 0x70000000
#: The sections of CUDA's global, local and shared memory take no room in the file.
_UNSTORED = {0x70000007, 0x70000009, 0x7000000A, 0x70000015}
#: Records of a kernel's ".nv.info" section. Only those of the sized format have a payload.
_SIZED_FORMAT, _MAX_THREADS, _REQUIRED_THREADS, _PARAMETER = 4, 0x05, 0x10, 0x17
#: Records of the module's own ".nv.info" section, one for each function.
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F
_KERNEL_INFO = ".nv.info."


class _Cubin(NamedTuple):
    target: Target
    hints: dict[str, Hint]
    registers: int
    frame_bytes: int


def _cubin(data: memoryview) -> _Cubin:
    file = elf.File(data)
    if file.machine != _EM_CUDA:
        raise InvalidExecutableError(
            f"the binary is an ELF file for machine {file.machine}, not a 64-bit cubin ({_EM_CUDA})"
        )
    file.check(_UNSTORED)
    hints, unread, counts = {}, len(data), {_REGISTER_COUNT: 0, _FRAME_SIZE: 0}
    for section in file.sections:
        if section.kind in (elf.SHT_REL, elf.SHT_RELA):
            _require(file.sections[section.link].kind == elf.SHT_SYMTAB, "symbols are missing")
            for relocation in file.relocations_in(section):
                inside = relocation.offset < file.sections[section.info].size
                _require(inside, "a relocation is out of range")
        elif section.kind == _NV_INFO:
            records = list(_records(elf.Bytes(file.content(section))))
            for key, record in (each for each in records if each[0] in counts):
                counts[key] = max(counts[key], record.unpack("<4xI", 0, "a count")[0])
            hint, name = _hint(records), file.name(section)
            unread -= len(name)
            _require(unread >= 0, "the names of kernels overlap")
            if name.startswith(_KERNEL_INFO):
                hints[name.removeprefix(_KERNEL_INFO)] = hint
    # CUDA 13 moved the architecture from the first byte of the flags to the second.
    architecture = file.flags >> (8 if file.abi_version >= 8 else 0) & 0xFF
    return _Cubin(Target(architecture), hints, counts[_REGISTER_COUNT], counts[_FRAME_SIZE])


def _records(records: elf.Bytes) -> Iterator[tuple[int, elf.Bytes]]:
    position = 0
    while position < len(records.data):
        form, attribute, size = records.unpack("<BBH", position, "a kernel's attribute")
        position += 4
        _require(1 <= form <= _SIZED_FORMAT, "a kernel's attribute has an unknown format")
        if form == _SIZED_FORMAT:
            yield attribute, elf.Bytes(records.span(position, size, "a kernel's attribute"))
            position += size


def _hint(records: list[tuple[int, elf.Bytes]]) -> Hint:
    hint = Hint()
    for attribute, payload in records:
        if attribute in (_MAX_THREADS, _REQUIRED_THREADS):
            x, y, z = payload.unpack("<3I", 0, "a group size")
            hint = attrs.evolve(hint, group_size=(x, y, z), exact=attribute == _REQUIRED_THREADS)
        elif attribute == _PARAMETER:
            (log_alignment,) = payload.unpack("<8xB3x", 0, "a parameter")
            hint = attrs.evolve(hint, alignment=max(hint.alignment, 1 << log_alignment))
    return hint


# Fatbins

_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_FATBIN_PTX, _FATBIN_CUBIN = 1, 2
_FATBIN_ENTRY = "<H2xIQII4xI2I16xQ"


def _fatbin(data: memoryview, gpu: Target) -> dict[str, Hint]:
    """Only the driver unpacks compressed images, so they are checked for length alone."""
    header_size, size = elf.Bytes(data).unpack("<6xHQ", 0, "the fatbin's header")
    _require(header_size == 16, "the fatbin's header has the wrong size")
    rest = elf.Bytes(data).span(header_size, size, "the fatbin")
    images: list[tuple[Target, dict[str, Hint]]] = []
    while rest:
        fields = elf.Bytes(rest).unpack(_FATBIN_ENTRY, 0, "an image's header")
        kind, start, size, packed, options_at, architecture, name_at, name_size, unpacked = fields
        _require(start >= struct.calcsize(_FATBIN_ENTRY), "an image's header is too short")
        _require(max(options_at, name_at + name_size) <= start, "an image's header overflows")
        image = elf.Bytes(rest).span(start, size, "an image")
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
