"""`Device.sample_executable`: a shared library with IREE's interface, built with no linker."""

import struct

from halden.backend import Export
from halden_cpu.codegen import llvm
from halden_cpu.elf.objects import link
from halden_cpu.native import layout as at
from halden_cpu.targets import find_target

EXPORT = Export("sample", bindings=2, constants=3, group_size=(1, 1, 1))

_QUERY = "iree_hal_executable_library_query"
_TABLE_BYTES = 128
#: One call is one group, and so one item. `build` fills in the table's pointers.
_SOURCE = f"""
@table = hidden constant [{_TABLE_BYTES} x i8] zeroinitializer, align 8

define ptr @{_QUERY}(i32 %version, ptr %environment) nounwind {{
  ret ptr @table
}}

define i32 @sample(ptr %environment, ptr %state, ptr %group) nounwind {{
  %constants.at = getelementptr i8, ptr %state, i64 {at.STATE_CONSTANTS}
  %constants.first = load ptr, ptr %constants.at
  %constants = load [3 x i32], ptr %constants.first
  %row = extractvalue [3 x i32] %constants, 0
  %plane = extractvalue [3 x i32] %constants, 1
  %scale = extractvalue [3 x i32] %constants, 2
  %bindings.at = getelementptr i8, ptr %state, i64 {at.STATE_BINDINGS}
  %bindings.first = load ptr, ptr %bindings.at
  %bindings = load [2 x ptr], ptr %bindings.first
  %dst = extractvalue [2 x ptr] %bindings, 0
  %src = extractvalue [2 x ptr] %bindings, 1
  %id = load {{i32, i32, i16}}, ptr %group
  %x = extractvalue {{i32, i32, i16}} %id, 0
  %y = extractvalue {{i32, i32, i16}} %id, 1
  %z.short = extractvalue {{i32, i32, i16}} %id, 2
  %z = zext i16 %z.short to i32
  %rows = mul i32 %y, %row
  %planes = mul i32 %z, %plane
  %start = add i32 %rows, %planes
  %i.short = add i32 %start, %x
  %i = zext i32 %i.short to i64
  %to = getelementptr i32, ptr %dst, i64 %i
  %from = getelementptr i32, ptr %src, i64 %i
  %old = load i32, ptr %to
  %value = load i32, ptr %from
  %term = mul i32 %value, %scale
  %new = add i32 %old, %term
  store i32 %new, ptr %to
  ret i32 0
}}
"""

#: ELF's numbers for the machine, and for a relocation that adds the library's address.
_ELF_NUMBERS = {"x86_64": (62, 8), "aarch64": (183, 1027)}
#: The headers take the first page, and the code starts the second.
_PAGE = 4096
_LOAD, _DYNAMIC = 1, 2
_READ, _READ_AND_EXECUTE = 4, 5
_HASH, _STRINGS, _SYMBOLS, _RELOCATIONS, _RELOCATION_BYTES = 4, 5, 6, 7, 8
_GLOBAL_FUNCTION = 0x12


def build(target_name: str) -> bytes:
    """The file is one segment, so an offset in it is also an address in the loaded library."""
    target = find_target(target_name)
    machine, relative = _ELF_NUMBERS[target.architecture]
    code, symbols = link(llvm.object_code(_SOURCE, target), target.architecture)
    file = bytearray(_PAGE) + code

    def append(data: bytes) -> int:
        file.extend(bytes(-len(file) % 8) + data)
        return len(file) - len(data)

    # IREE's version 6: a header, and for each export a function, its attributes and a name.
    table, name = _PAGE + symbols["table"], append(EXPORT.name.encode() + b"\0")
    header, functions, names = append(struct.pack("<I20x", 6)), append(bytes(8)), append(bytes(8))
    attributes = append(struct.pack("<10xBBIIH42x", EXPORT.constants, EXPORT.bindings, 1, 1, 1))
    struct.pack_into("<I", file, table + 24, 1)
    pointers = {
        table: header,
        table + 32: functions,
        table + 40: attributes,
        table + 64: names,
        header + 8: name,
        functions: _PAGE + symbols["sample"],
        names: name,
    }

    relocations = b"".join(struct.pack("<3Q", cell, relative, to) for cell, to in pointers.items())
    query = struct.pack("<IBxHQ8x", 1, _GLOBAL_FUNCTION, 1, _PAGE + symbols[_QUERY])
    tags = {
        # One bucket, which holds the one symbol after the null symbol.
        _HASH: append(struct.pack("<5I", 1, 2, 1, 0, 0)),
        _STRINGS: append(f"\0{_QUERY}\0".encode()),
        _SYMBOLS: append(bytes(24) + query),
        _RELOCATIONS: append(relocations),
        _RELOCATION_BYTES: len(relocations),
    }
    dynamic = append(b"".join(struct.pack("<2Q", *tag) for tag in tags.items()) + bytes(16))

    def segment(kind: int, access: int, start: int, alignment: int) -> bytes:
        size = len(file) - start
        return struct.pack("<2I6Q", kind, access, start, start, start, size, size, alignment)

    identity = b"\x7fELF\x02\x01\x01"
    headers = struct.pack("<16sHHI8xQ12x3H6x", identity, 3, machine, 1, 64, 64, 56, 2)
    headers += segment(_LOAD, _READ_AND_EXECUTE, 0, _PAGE) + segment(_DYNAMIC, _READ, dynamic, 8)
    file[: len(headers)] = headers
    return bytes(file)
