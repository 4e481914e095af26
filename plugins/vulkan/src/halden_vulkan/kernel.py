"""Python kernels, loaded as pipelines.

A module's push constants are the extra words of its grid plan, and then either the launch's words
or their address. A specialization constant says which, so one module gives both pipelines. If even
the extra words do not fit, their address takes their place.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from halden.backend import (
    ArrayType,
    Binary,
    KernelFunction,
    KernelInfo,
    Triple,
    UnsupportedError,
    codegen,
)
from halden_vulkan.barriers import Spans
from halden_vulkan.context import Context
from halden_vulkan.encoder import INLINE_BYTES, Encoder
from halden_vulkan.pipelines import Pipeline
from halden_vulkan.spirv.linkage import FROM_TABLE, LOOP_LIMIT, add_float_controls
from halden_vulkan.stream import VulkanStream

#: After this many rounds of all its loops together, lavapipe ends each loop without a word.
LAVAPIPE_LOOP_ROUNDS = 65535
_SUBGROUP_CAPABILITIES = frozenset({"GroupNonUniform", "CooperativeMatrixKHR"})


class VulkanKernel(KernelFunction):
    def __init__(self, context: Context, binary: Binary, info: KernelInfo) -> None:
        self.info = info
        self._context = context
        self._notes = binary.notes
        self._plan = codegen.Plan.from_json(binary.notes["plan"])
        self._uses_subgroups = not _SUBGROUP_CAPABILITIES.isdisjoint(binary.notes["capabilities"])
        self._refuse_if_unfit()
        self._code = add_float_controls(binary, context.float_controls)

        self.pack = struct.Struct(info.word_format).pack
        #: Where the launch shape is among the words.
        self._shape = slice(1, 1 + info.rank)
        self.pieces = functools.lru_cache(maxsize=256)(functools.partial(split, self._plan))
        self._spans = span_finder(info)

        self.pushes_extra: bool = binary.notes["pushes_extra"]
        self._from_table: Pipeline | None = None
        #: The pipeline that takes its words as push constants, if they fit.
        self.direct = self._create(from_table=False) if binary.notes["direct"] else None
        if self.direct is None:
            self.from_table()
        self._launcher = self._make_launcher()

    def _refuse_if_unfit(self) -> None:
        """A module that asks for more than the device has may crash its driver."""
        device, name = self._context.info, self.info.name
        missing = sorted(set(self._notes["capabilities"]) - self._context.capabilities)
        if missing:
            raise UnsupportedError(f"{name} needs {', '.join(missing)}, which {device.uri} lacks")
        shared_memory = self._context.adapter.limits.maxComputeSharedMemorySize
        max_items = device.limits.max_group_items
        if self._uses_subgroups:
            max_items = self._context.adapter.subgroups.max_items(max_items)
        for what, needed, limit in (
            ("bytes of shared memory", self._notes["shared_bytes"], shared_memory),
            ("items a group", math.prod(self._plan.group_size), max_items),
            ("bytes of arguments", 8 * len(self.info.word_types), INLINE_BYTES // 2),
        ):
            if needed > limit:
                raise UnsupportedError(f"{name} needs {needed} {what}; {device.uri} has {limit}")

    def _create(self, from_table: bool) -> Pipeline:
        adapter = self._context.adapter
        constants = (
            (FROM_TABLE, int(from_table)),
            (LOOP_LIMIT, LAVAPIPE_LOOP_ROUNDS if adapter.is_lavapipe else 0),
        )
        items = math.prod(self._plan.group_size)
        subgroups = adapter.subgroups.request(items) if self._uses_subgroups else None
        return self._context.pipelines.create_generated(self._code, constants, subgroups)

    def from_table(self) -> Pipeline:
        """The pipeline that reads its words from memory."""
        if self._from_table is None:
            self._from_table = self._create(from_table=True)
        return self._from_table

    def launcher(self) -> Callable[..., None]:
        return self._launcher

    def _make_launcher(self) -> Callable[..., None]:
        pack, find_spans, direct = self.pack, self._spans, self.direct
        shape, find_pieces = self._shape, self.pieces

        def launch(stream: VulkanStream, *words: Any) -> None:
            pieces, packed, spans = find_pieces(words[shape]), pack(*words), find_spans(words)
            with stream.lock:
                timeline = stream.timeline
                encoder = timeline.encoder()
                if direct is not None:
                    encoder.touch(spans)
                    for extra, grid in pieces:
                        encoder.run(direct, extra + packed, grid)
                else:
                    for extra, grid in pieces:
                        table = encoder.stage(packed)
                        reads = (table, table + len(packed), False)
                        self.run_from_table(encoder, extra, grid, table, (*spans, reads))
                timeline.queued()

        return launch

    def run_from_table(
        self, encoder: Encoder, extra: bytes, grid: Triple, table: int, spans: Spans
    ) -> None:
        """Records one piece of a launch whose words are at the address `table`."""
        if not self.pushes_extra:
            staged = encoder.stage(extra)
            spans = (*spans, (staged, staged + len(extra), False))
            extra = struct.pack("=Q", staged)
        encoder.touch(spans)
        encoder.run(self.from_table(), extra + struct.pack("=Q", table), grid)

    def close(self) -> None:
        pipelines = self.direct, self._from_table
        self.direct = self._from_table = None
        for pipeline in filter(None, pipelines):
            self._context.pipelines.destroy(pipeline)


def split(plan: codegen.Plan, shape: tuple[int, ...]) -> tuple[tuple[bytes, Triple], ...]:
    """The dispatches for a launch shape: the extra words and the grid of each."""
    if plan.rank == 1:
        # The plan takes 11 microseconds over a new shape, twice as long as the rest of a launch.
        groups = -(-shape[0] // (plan.group_size[0] * plan.items if plan.items else 1))
        if 0 < groups <= plan.max_grid[0]:
            return ((bytes(8), (groups, 1, 1)),)
    return tuple(
        (struct.pack(f"={len(each.words)}q", *each.words), each.grid)
        for each in plan.launches(shape)
    )


def span_finder(info: KernelInfo) -> Callable[[Sequence[Any]], Spans]:
    """A function from a launch's words to the memory that it touches."""
    arrays = [
        (first, parameter.type, parameter.writes)
        for parameter, first in zip(info.parameters, info.first_words, strict=True)
        if isinstance(parameter.type, ArrayType) and (parameter.reads or parameter.writes)
    ]
    if not info.prints and all(kind.layout == "c" for _, kind, _ in arrays):
        return _dense_span_finder(arrays)

    def find(words: Sequence[Any]) -> Spans:
        # Counting the status block as written keeps the output of launches in order.
        output = ((words[0], words[0] + 8, True),) if info.prints else ()
        return *info.spans(words), *output

    return find


def _dense_span_finder(
    arrays: Sequence[tuple[int, ArrayType, bool]],
) -> Callable[[Sequence[Any]], Spans]:
    """Compiles one expression, such as `((w[2], w[2] + 4 * w[3], True),)`.

    For three arrays that takes a third of the time of a loop over them.
    """
    spans = ""
    # A conflict is likeliest in what is written, and the search stops at the first.
    for first, kind, writes in sorted(arrays, key=lambda array: not array[2]):
        extents = "".join(f" * w[{first + 1 + axis}]" for axis in range(kind.ndim))
        spans += f"(w[{first}], w[{first}] + {kind.type.size}{extents}, {writes}), "
    find: Callable[[Sequence[Any]], Spans] = eval(f"lambda w: ({spans})", {})
    return find
