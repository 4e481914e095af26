"""AMD code objects (HSACO): which GPU they are for, and what each kernel takes.

The metadata is a MessagePack note, described in LLVM's "User Guide for AMDGPU Backend".
"""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import attrs
import msgpack

from halden.backend import InvalidExecutableError, Triple, elf
from halden.backend.elf import corrupt
from halden.backend.streams import Layout
from halden_hip.container import Container

_T = TypeVar("_T")

MOST_BYTES = 1 << 30

_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED_BUNDLE_MAGIC = b"CCOB"
_BUNDLE_ENTRY = struct.Struct("<3Q")
_MOST_BUNDLE_ENTRIES = 1024

_METADATA_NOTE = (b"AMDGPU\0", 32)
_MOST_METADATA_BYTES = 1 << 26
_MOST_ARGUMENT_BYTES = 1 << 16
_PROCESSOR = re.compile(r"-(gfx[0-9a-z-]+)(?::[a-z]+[+-])*\Z")
#: The start of a kernel descriptor: its shared, private and argument bytes, and where its code is.
_DESCRIPTOR = struct.Struct("<IIIxxxxq40x")
_MOST_GROUP_ITEMS = 1024
#: The metadata does not say what a kernel assumes of its pointers. IREE's assume this much.
_ALIGNMENT_OF_FIXED_GROUPS = 16


@attrs.frozen
class CodeObject:
    image: bytes
    layouts: Mapping[str, Layout]


def read(data: bytes, target: str) -> CodeObject:
    """Checks a code object, or the one for `target` in a bundle from `hipcc --genco`."""
    if len(data) > MOST_BYTES:
        raise InvalidExecutableError(f"{len(data)} bytes are over the limit of {MOST_BYTES}")
    if data.startswith(_BUNDLE_MAGIC):
        data = _unbundle(data, target)
    if data.startswith(_COMPRESSED_BUNDLE_MAGIC):
        raise InvalidExecutableError(
            "compressed offload bundles cannot be loaded; build with --no-offload-compress"
        )
    if not data.startswith(elf.MAGIC):
        raise InvalidExecutableError(
            f"HIP loads code objects (HSACO) and offload bundles, but this starts with {data[:8]!r}"
        )
    file = Container(data)
    metadata = _metadata(file)
    built_for = _processor(_field(metadata, "amdhsa.target", str))
    if not _suits(built_for, target):
        raise InvalidExecutableError(
            f"the code object was built for {built_for}, but the device is {target}"
        )
    layouts = {}
    for kernel in _field(metadata, "amdhsa.kernels", list):
        name = _field(kernel, ".name", str)
        if not name or "\0" in name or name in layouts:
            corrupt(f"a kernel is named {name[:100]!r}")
        _check_descriptor(file, kernel)
        layouts[name] = _layout(name, kernel)
    return CodeObject(data, layouts)


def _processor(identifier: str) -> str:
    match = _PROCESSOR.search(identifier[-200:])
    return match[1] if match else repr(identifier[:100])


def _suits(processor: str, target: str) -> bool:
    """Which GPUs a generic target covers is left to HIP."""
    return processor == target or processor.endswith("-generic")


def _unbundle(data: bytes, target: str) -> bytes:
    images = {_processor(name): image for name, image in _bundle_entries(data) if "amdgcn" in name}
    family = f"gfx{target[3:-2]}"
    for processor in (target, f"{family}-{target[-2]}-generic", f"{family}-generic"):
        if processor in images:
            return bytes(images[processor])
    raise InvalidExecutableError(
        f"the offload bundle was built for {', '.join(images) or 'no AMD GPU'}, but the device "
        f"is {target}"
    )


def _bundle_entries(data: bytes) -> Iterator[tuple[str, memoryview]]:
    position = len(_BUNDLE_MAGIC) + 8
    count = int.from_bytes(data[position - 8 : position], "little")
    if count > _MOST_BUNDLE_ENTRIES or position > len(data):
        corrupt("its bundle's header is malformed")
    for _ in range(count):
        if position + _BUNDLE_ENTRY.size > len(data):
            corrupt("its bundle's table is cut short")
        offset, size, name_size = _BUNDLE_ENTRY.unpack_from(data, position)
        name_at = position + _BUNDLE_ENTRY.size
        position = name_at + name_size
        if offset + size > len(data) or position > len(data) or name_size > 1024:
            corrupt("an entry of its bundle runs past the end")
        name = data[name_at:position].decode(errors="replace")
        yield name, memoryview(data)[offset : offset + size]


def _metadata(file: Container) -> Any:
    found = [content for owner, kind, content in file.notes() if (owner, kind) == _METADATA_NOTE]
    if len(found) != 1:
        corrupt(f"it has {len(found)} metadata notes")
    if len(found[0]) > _MOST_METADATA_BYTES:
        raise InvalidExecutableError(f"the metadata is over {_MOST_METADATA_BYTES} bytes")
    try:
        return msgpack.unpackb(found[0], max_ext_len=0, max_bin_len=0)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        corrupt(f"its metadata cannot be read ({type(error).__name__})")


def _field(record: Any, key: str, kind: type[_T]) -> _T:
    value = record.get(key) if isinstance(record, dict) else None
    if type(value) is not kind:
        corrupt(f"its metadata has no {kind.__name__} for {key}")
    return value


def _number(record: Any, key: str, most: int) -> int:
    value = _field(record, key, int)
    if not 0 <= value <= most:
        corrupt(f"its metadata has {value} for {key}")
    return value


def _check_descriptor(file: Container, kernel: Any) -> None:
    """The hardware goes by the descriptor and HIP by the metadata, so the two must agree."""
    name = _field(kernel, ".symbol", str)
    symbol = file.symbols.get(name)
    if symbol is None or symbol.size != _DESCRIPTOR.size or not name.endswith(".kd"):
        corrupt(f"there is no kernel descriptor {name[:100]!r}")
    *sizes, code_offset = _DESCRIPTOR.unpack(file.mapped(symbol.value, _DESCRIPTOR.size))
    keys = ".group_segment_fixed_size", ".private_segment_fixed_size", ".kernarg_segment_size"
    stated = [_number(kernel, key, 2**32) for key in keys]
    # Assemblers may leave the descriptor's argument size at zero.
    if sizes[:2] != stated[:2] or sizes[2] not in (0, stated[2]):
        corrupt(f"the descriptor {name[:100]!r} disagrees with the metadata")
    file.mapped(symbol.value + code_offset, 4)


def _layout(name: str, kernel: Any) -> Layout:
    total = _number(kernel, ".kernarg_segment_size", _MOST_ARGUMENT_BYTES)
    if _number(kernel, ".kernarg_segment_align", 4096).bit_count() != 1:
        corrupt(f"the arguments of {name!r} have an impossible alignment")
    parameters: list[tuple[int, int]] = []
    kinds: list[str] = []
    end, hidden = 0, False
    for argument in _field(kernel, ".args", list) if ".args" in kernel else ():
        offset, size = _number(argument, ".offset", total), _number(argument, ".size", total)
        kind = _field(argument, ".value_kind", str)
        if offset < end or offset + size > total or (kind == "global_buffer" and size != 8):
            corrupt(f"the arguments of {name!r} are misplaced")
        end = offset + size
        # HIP fills these in itself.
        if kind.startswith("hidden_"):
            hidden = True
        elif kind in ("global_buffer", "by_value") and not hidden:
            parameters.append((offset, size))
            kinds.append(kind)
        else:
            raise InvalidExecutableError(
                f"{name!r} takes an argument of the kind {kind[:100]!r}; only pointers and plain "
                "values can be passed"
            )
    pointers = len(list(itertools.takewhile("global_buffer".__eq__, kinds)))
    if parameters[:pointers] != [(8 * index, 8) for index in range(pointers)]:
        corrupt(f"the pointers of {name!r} are misplaced")

    most = _number(kernel, ".max_flat_workgroup_size", _MOST_GROUP_ITEMS)
    required = _required_group_size(kernel)
    # The highest bound is also what a kernel with no __launch_bounds__ has.
    bound = (most, 1, 1) if most < _MOST_GROUP_ITEMS else None
    return Layout(
        parameters=tuple(parameters),
        pointers=pointers,
        group_size=required or bound,
        exact_group_size=required is not None,
        max_group_items=most,
        static_shared_memory=kernel[".group_segment_fixed_size"],
        alignment=_ALIGNMENT_OF_FIXED_GROUPS if required else 1,
    )


def _required_group_size(kernel: Any) -> Triple | None:
    if ".reqd_workgroup_size" not in kernel:
        return None
    size = _field(kernel, ".reqd_workgroup_size", list)
    if len(size) != 3 or any(type(extent) is not int for extent in size):
        corrupt("its metadata has a malformed group size")
    return size[0], size[1], size[2]
