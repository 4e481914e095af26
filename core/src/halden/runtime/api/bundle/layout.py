"""A bundle, and its bytes: a header, a JSON manifest and modules. See docs/bundles.md."""

import hashlib
import inspect
import json
import reprlib
import struct
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from halden.backend import Binary
from halden.compiler import serialize
from halden.compiler.arguments import Signature
from halden.compiler.signature import KernelInfo, ScalarType, Type
from halden.errors import InvalidExecutableError
from halden.runtime.commands import arguments

MAGIC = b"\x89HALDEN\n"
VERSION = 1
MAX_MANIFEST_BYTES = 16 << 20
#: The magic, the version, the bytes of the manifest and of the modules, and their SHA-256.
HEADER = struct.Struct("<8sIIQ32s")

_KINDS = {
    "positional": inspect.Parameter.POSITIONAL_ONLY,
    "either": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "keyword": inspect.Parameter.KEYWORD_ONLY,
}
_T = TypeVar("_T")


@attrs.frozen
class Target:
    """The names of its fields are keys of the manifest."""

    driver: str
    name: str
    #: The driver's `DeviceFactory.binary_version` when it compiled.
    binary_version: int
    #: The plugin and its outside tools, for people to read.
    producer: str

    def __str__(self) -> str:
        return f"{self.driver}:{self.name}"


@attrs.frozen
class Overload:
    """A kernel for one signature. It has a module for each of the bundle's targets, in order."""

    info: KernelInfo
    modules: tuple[Binary, ...]
    #: For each module, whether it does without `Feature.FLOAT64`, whatever `info` says.
    emulates_float64: tuple[bool, ...]

    @property
    def signature(self) -> Signature:
        kinds = tuple(parameter.type for parameter in self.info.parameters)
        return Signature(kinds, self.info.rank, None if self.info.spread else self.info.group_size)


@attrs.frozen
class ExportedKernel:
    parameters: inspect.Signature
    overloads: tuple[Overload, ...]


@attrs.frozen
class Bundle:
    targets: tuple[Target, ...]
    kernels: Mapping[str, ExportedKernel]
    #: The text of each file that the kernels were made from.
    sources: Mapping[str, str]


def is_bundle(data: bytes) -> bool:
    return data.startswith(MAGIC)


def write(bundle: Bundle) -> bytes:
    modules = bytearray()

    def module(binary: Binary, emulates_float64: bool) -> dict[str, Any]:
        modules.extend(binary.code)
        record = {"size": len(binary.code), "notes": dict(binary.notes)}
        return record | {"emulates_float64": True} if emulates_float64 else record

    def overload(each: Overload) -> dict[str, Any]:
        info = serialize.info_to_json(each.info)
        records = [*map(module, each.modules, each.emulates_float64)]
        return {"id": f"{each.info.id:x}", "info": info, "modules": records}

    def kernel(name: str, each: ExportedKernel) -> dict[str, Any]:
        given = [*map(_write_parameter, each.parameters.parameters.values())]
        return {"name": name, "parameters": given, "overloads": [*map(overload, each.overloads)]}

    targets = [*map(attrs.asdict, bundle.targets)]
    kernels = [kernel(*pair) for pair in bundle.kernels.items()]
    manifest = {"targets": targets, "kernels": kernels, "sources": dict(bundle.sources)}
    text = json.dumps(manifest, separators=(",", ":"), sort_keys=True).encode("ascii")
    if len(text) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"the manifest would have {len(text)} bytes, and the limit is {MAX_MANIFEST_BYTES}; "
            "split the kernels over several bundles"
        )
    body = text + modules
    checksum = hashlib.sha256(body).digest()
    return HEADER.pack(MAGIC, VERSION, len(text), len(modules), checksum) + body


def read(data: bytes) -> Bundle:
    """Checks all but the modules' own contents. Any fault is an `InvalidExecutableError`."""
    if not is_bundle(data):
        raise InvalidExecutableError("this is not a bundle; `halden compile` makes those")
    if len(data) < HEADER.size:
        raise InvalidExecutableError(f"the bundle is truncated: it has only {len(data)} bytes")
    _, version, manifest_bytes, module_bytes, checksum = HEADER.unpack_from(data)
    if version != VERSION:
        raise InvalidExecutableError(
            f"the bundle has format version {version}, and this halden reads version {VERSION}; "
            "upgrade halden, or compile the bundle again"
        )
    if manifest_bytes > MAX_MANIFEST_BYTES:
        raise InvalidExecutableError(
            f"the bundle's manifest has {manifest_bytes} bytes; the limit is {MAX_MANIFEST_BYTES}"
        )
    declared = HEADER.size + manifest_bytes + module_bytes
    if len(data) != declared:
        fault = "truncated" if len(data) < declared else "corrupt"
        raise InvalidExecutableError(
            f"the bundle is {fault}: it has {len(data)} bytes, and its header says {declared}"
        )
    body = memoryview(data)[HEADER.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise InvalidExecutableError("the bundle is corrupt: its checksum does not match")
    try:
        return _Reader(body[manifest_bytes:]).bundle(json.loads(bytes(body[:manifest_bytes])))
    except (ValueError, RecursionError) as error:
        raise InvalidExecutableError(f"the bundle's manifest is corrupt: {error}") from None


class _Reader:
    def __init__(self, modules: memoryview) -> None:
        self._unread = modules

    def bundle(self, manifest: object) -> Bundle:
        targets = tuple(map(_read_target, _field(manifest, "targets", list)))
        kernels: dict[str, ExportedKernel] = {}
        for record in _field(manifest, "kernels", list):
            name = _field(record, "name", str)
            if name in kernels:
                raise ValueError(f"two kernels are named {reprlib.repr(name)}")
            kernels[name] = self._kernel(record, len(targets))
        if self._unread:
            raise ValueError(f"{len(self._unread)} bytes belong to no module")
        sources = _field(manifest, "sources", dict)
        return Bundle(targets, kernels, {name: _field(sources, name, str) for name in sources})

    def _kernel(self, record: object, targets: int) -> ExportedKernel:
        parameters = inspect.Signature([*map(_read_parameter, _field(record, "parameters", list))])
        overloads = []
        for overload in _field(record, "overloads", list):
            info = serialize.info_from_json(_field(overload, "info", list))
            if [parameter.name for parameter in info.parameters] != list(parameters.parameters):
                raise ValueError("an overload has other parameters than its kernel")
            if any(site.function is not None for site in info.sites):
                raise ValueError("a kernel calls a function of the process that compiled it")
            if info.allocates:
                raise ValueError("a kernel allocates from a heap")
            # The modules report by the id that they were compiled with, however ids are made now.
            object.__setattr__(info, "id", int(_field(overload, "id", str), 16))
            records = _field(overload, "modules", list)
            modules = tuple(map(self._module, records))
            if len(modules) != targets:
                raise ValueError(f"an overload has {len(modules)} modules for {targets} targets")
            emulated = tuple(each.get("emulates_float64") is True for each in records)
            overloads.append(Overload(info, modules, emulated))
        return ExportedKernel(parameters, tuple(overloads))

    def _module(self, record: object) -> Binary:
        size = _field(record, "size", int)
        if not 0 <= size <= len(self._unread):
            raise ValueError(f"a module has {size} bytes, and {len(self._unread)} are left")
        code, self._unread = self._unread[:size], self._unread[size:]
        return Binary(bytes(code), _field(record, "notes", dict))


def _field(record: object, name: str, kind: type[_T]) -> _T:
    value = record.get(name) if isinstance(record, dict) else None
    if type(value) is not kind:
        found = reprlib.repr(value)
        raise ValueError(f"{reprlib.repr(name)} must be a {kind.__name__}, but is {found}")
    return value


def _read_target(record: object) -> Target:
    fields = inspect.get_annotations(Target)
    return Target(*(_field(record, name, kind) for name, kind in fields.items()))


def _write_parameter(parameter: inspect.Parameter) -> dict[str, Any]:
    passing = next(name for name, kind in _KINDS.items() if kind is parameter.kind)
    record: dict[str, Any] = {"name": parameter.name, "passing": passing}
    # No other default is a valid argument that a file can hold, so such a parameter is required.
    if (kind := arguments.scalar_type(parameter.default)) is not None:
        value = kind.type.dtype.type(parameter.default).tobytes().hex()
        record["default"] = {"type": kind.type.value, "weak": kind.weak, "bytes": value}
    return record


def _read_parameter(record: Any) -> inspect.Parameter:
    name, passing = _field(record, "name", str), _field(record, "passing", str)
    if not name.isidentifier() or passing not in _KINDS:
        raise ValueError(f"{reprlib.repr(record)} is not a parameter")
    if "default" not in record:
        return inspect.Parameter(name, _KINDS[passing])
    default = record["default"]
    kind = ScalarType(Type(_field(default, "type", str)), _field(default, "weak", bool))
    (value,) = np.frombuffer(bytes.fromhex(_field(default, "bytes", str)), kind.type.dtype)
    return inspect.Parameter(name, _KINDS[passing], default=value.item() if kind.weak else value)
