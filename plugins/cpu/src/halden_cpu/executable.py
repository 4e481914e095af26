"""Shared libraries with version 6 of IREE's executable-library interface."""

import ctypes
import struct
from collections.abc import Mapping, Sequence

import attrs

from halden.backend import Dispatch, Executable, Export, Function
from halden_cpu import libc
from halden_cpu.elf.files import refuse
from halden_cpu.elf.libraries import Library
from halden_cpu.native import layout as at
from halden_cpu.native.pool import Pool, Program

_QUERY = "iree_hal_executable_library_query"
_VERSION = 6
#: IREE's compiler assumes this of every binding.
_ALIGNMENT = 64
_LOCAL_PAGE = 4096
#: A zeroed iree_hal_executable_environment_v0_t: no imports, constants or processor features.
_ENVIRONMENT_SIZE = 96
# Offsets in iree_hal_executable_library_v0_t.
_IMPORT_COUNT, _EXPORT_COUNT, _FUNCTIONS, _ATTRIBUTES, _NAMES, _CONSTANT_COUNT = (
    8,
    24,
    32,
    40,
    64,
    104,
)
_ATTRIBUTES_SIZE = 64


class CpuFunction(Function):
    def __init__(
        self, export: Export, pool: Pool, entry: int, environment: int, local_bytes: int
    ) -> None:
        super().__init__(export, _ALIGNMENT)
        self._head = entry, environment
        self._local_bytes = max(local_bytes, export.shared_memory)
        if self._local_bytes > at.MAX_FRAME_BYTES:
            refuse(
                f"{export.name!r} needs {self._local_bytes} bytes of local memory for each group, "
                f"and the limit is {at.MAX_FRAME_BYTES}"
            )
        self._state = struct.pack(
            "=IIHH10xBB",
            *export.group_size or (1, 1, 1),
            export.constants,
            min(pool.threads, 255),
            export.bindings,
        )
        # The word for an indirect grid's address is there even when the grid is direct.
        self.program = Program(pool.functions["dispatch"], at.BY_GRID, export.bindings + 1, None)

    def encode(self, command: Dispatch, fault: int) -> tuple[Program, bytes, bytes]:
        count, grid = len(command.bindings), command.grid
        address, groups = (grid, (0, 0, 0)) if isinstance(grid, int) else (0, grid)
        indirect = isinstance(grid, int)
        words = struct.pack(f"={count + 1}Q", *command.bindings, address)
        head = struct.pack(
            "=6Q3I4x", *self._head, fault, self._local_bytes, count, indirect, *groups
        )
        sizes = struct.pack(f"={count}Q", *command.sizes)
        return self.program, words, head + self._state + sizes + command.constants


class CpuExecutable(Executable):
    def __init__(
        self, pool: Pool, architecture: str, data: bytes, exports: Sequence[Export] | None
    ) -> None:
        self._functions: dict[str, CpuFunction] = {}
        self._library = Library(data, architecture)
        self._environment = libc.allocate_copy(bytes(_ENVIRONMENT_SIZE))
        try:
            found = _read_exports(self._library, _find_table(self._library, self._environment))
            for wanted in [each[0] for each in found.values()] if exports is None else exports:
                if wanted.name not in found:
                    refuse(
                        f"it has no export {wanted.name!r}; it has {', '.join(map(repr, found))}"
                    )
                export, entry, local_bytes = found[wanted.name]
                self._functions[wanted.name] = CpuFunction(
                    _reconcile(wanted, export), pool, entry, self._environment, local_bytes
                )
        except BaseException:
            self.close()
            raise

    @property
    def functions(self) -> Mapping[str, Function]:
        return self._functions

    def close(self) -> None:
        for function in self._functions.values():
            function.program.close()
        self._library.image.close()
        environment, self._environment = self._environment, 0
        libc.free(environment)


def _reconcile(wanted: Export, found: Export) -> Export:
    for field in ("bindings", "constants", "group_size"):
        given, actual = getattr(wanted, field), getattr(found, field)
        if given is not None and given != actual:
            refuse(f"its export {found.name!r} has {field}={actual}, not {given}")
    return attrs.evolve(wanted, group_size=found.group_size)


def _looks_like_table(library: Library, offset: int) -> bool:
    """Whether this is a pointer to a header of our version, with the export lists after it."""
    header = library.pointers[offset]
    return (
        offset + _FUNCTIONS in library.pointers
        and offset + _ATTRIBUTES in library.pointers
        and header + 8 in library.pointers
        and library.contents.unpack("<I", header, "the header") == (_VERSION,)
    )


def _find_table(library: Library, environment: int) -> int:
    """The offset of the library's table of exports.

    The query function of a compiled library only returns its one table. Finding that by its shape
    instead means that no code runs before a dispatch, so a damaged file cannot crash the load.
    """
    query = library.find_function(_QUERY)
    if query is None:
        refuse(f"it does not export {_QUERY}; build it with IREE's llvm-cpu backend")
    tables = [offset for offset in library.pointers if _looks_like_table(library, offset)]
    if not tables:
        refuse(
            f"it has no table of exports in version {_VERSION} of IREE's executable-library "
            f"interface, so it is corrupt or from another release of IREE"
        )
    for initialiser in library.initialisers():
        ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(initialiser)(0, 0, 0)
    if len(tables) == 1:
        return tables[0]
    ask = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint32, ctypes.c_void_p)(query)
    table: int = ask(_VERSION, environment) - library.image.address
    if table not in tables:
        refuse(f"its {_QUERY} offers nothing for version {_VERSION} on this processor")
    return table


def _read_exports(library: Library, table: int) -> dict[str, tuple[Export, int, int]]:
    """Each export with the address of its function and the bytes of local memory that it needs."""
    contents, pointers = library.contents, library.pointers

    def number(offset: int) -> int:
        return int(contents.unpack("<I", offset, "the table of exports")[0])

    if number(pointers[table] + 20):
        refuse("it was built for a sanitizer")
    if imports := number(table + _IMPORT_COUNT):
        refuse(f"it imports {imports} functions from its runtime; link them in instead")
    if constants := number(table + _CONSTANT_COUNT):
        refuse(f"it needs {constants} executable constants, which this driver does not supply")
    exports = {}
    for index in range(number(table + _EXPORT_COUNT)):
        function = pointers.get(pointers[table + _FUNCTIONS] + 8 * index)
        entry = library.code_address(function, f"export {index}")
        name = str(index)
        if table + _NAMES in pointers:
            text = pointers.get(pointers[table + _NAMES] + 8 * index, -1)
            name = contents.text(text, f"the name of export {index}")
        record = pointers[table + _ATTRIBUTES] + _ATTRIBUTES_SIZE * index
        pages, constants, bindings, x, y, z = contents.unpack("<8xHBBIIH", record, "an export")
        if name in exports:
            refuse(f"it is corrupt: two exports are named {name!r}")
        export = Export(name, bindings, constants, (max(x, 1), max(y, 1), max(z, 1)))
        exports[name] = export, entry, pages * _LOCAL_PAGE
    return exports
