"""What the launch convention guarantees about a kernel's words and ids."""

import math

import attrs

from halden.compiler import ir
from halden.compiler.passes.values import INT64_MAX, Span
from halden.compiler.signature import ArrayType

#: No processor addresses more bytes than this.
_ADDRESS_SPACE = 1 << 57
#: A ballot has a bit for each lane.
_MAX_SUBGROUP = 64


@attrs.frozen
class Input:
    """`kind` is a leaf of `Value.op`."""

    kind: str
    span: Span | None = None


Inputs = dict[ir.Var | ir.Id, Input]


def launch_shape(kernel: ir.Kernel) -> tuple[ir.Var, ...]:
    return kernel.words[1 : 1 + kernel.info.rank]


def kernel_inputs(kernel: ir.Kernel, max_items: int = INT64_MAX) -> Inputs:
    """The inputs of a launch with at most `max_items` work items along each axis."""
    info = kernel.info
    inputs: Inputs = {word: Input("word") for word in kernel.words}
    for parameter, first in zip(info.parameters, info.first_words, strict=True):
        kind = parameter.type
        if isinstance(kind, ArrayType):
            # An empty or broadcast array can have any extents; a dense vector has to exist.
            dense = kind.ndim == 1 and kind.layout != "any"
            for word in kernel.words[first + 1 : first + 1 + kind.ndim]:
                inputs[word] = Input("extent", (0, _ADDRESS_SPACE if dense else INT64_MAX))
        elif parameter.bounds is not None and kernel.words[first].type.is_signed:
            low, high = parameter.bounds
            inputs[kernel.words[first]] = Input("word", (low, min(high, INT64_MAX)))
    sizes = info.group_size or (1,) * info.rank
    for axis, (word, size) in enumerate(zip(launch_shape(kernel), sizes, strict=True)):
        inputs[word] = Input("extent", (1, max_items // size))
        place = ir.Id("group" if info.group_size else "global", axis)
        inputs[place] = Input("launch_id", (0, max_items // size - 1))
    if info.group_size:
        lanes = min(math.prod(sizes), _MAX_SUBGROUP)
        for axis, size in enumerate(sizes):
            inputs[ir.Id("local", axis)] = Input("local_id", (0, size - 1))
            inputs[ir.Id("lane", axis)] = Input("local_id", (0, lanes - 1))
            inputs[ir.Id("subgroup_size", axis)] = Input("input", (1, _MAX_SUBGROUP))
    return inputs
