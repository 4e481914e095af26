"""Kernel IR as bytes, for a backend whose `Binary` is the IR itself, such as an interpreter."""

import json
from typing import Any

import attrs

from halden.compiler import ir
from halden.compiler.signature import KernelInfo, Type

_NODES: dict[str, Any] = {
    name: node for name, node in vars(ir).items() if isinstance(node, type) and attrs.has(node)
}


def dump_ir(kernel: ir.Kernel) -> bytes:
    """All of a kernel but its `info`, as JSON. A node that is used twice is stored once."""
    rows: list[list[Any]] = []
    numbers: dict[int, int] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, tuple):
            return [encode(item) for item in value]
        if isinstance(value, Type):
            return {"type": value.value}
        if not attrs.has(type(value)):
            return value
        if id(value) not in numbers:
            names = [field.name for field in attrs.fields(type(value)) if field.init]
            rows.append([type(value).__name__, *[encode(getattr(value, name)) for name in names]])
            numbers[id(value)] = len(rows) - 1
        return {"node": numbers[id(value)]}

    parts = encode((kernel.words, kernel.body, kernel.scratch))
    return json.dumps([rows, parts], separators=(",", ":")).encode()


def load_ir(code: bytes, info: KernelInfo) -> ir.Kernel:
    """The kernel that `dump_ir` stored."""
    rows, parts = json.loads(code)
    nodes: list[Any] = []

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(decode(item) for item in value)
        if isinstance(value, dict):
            return Type(value["type"]) if "type" in value else nodes[value["node"]]
        return value

    for name, *fields in rows:
        nodes.append(_NODES[name](*decode(fields)))
    return ir.Kernel(info, *decode(parts))
