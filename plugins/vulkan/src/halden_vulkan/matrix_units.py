"""Finds a device's matrix units.

Vulkan does not say which item holds which sum of a cooperative matrix, and a `MatrixUnit` must. So
a small shader finds out, once for each shape.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
from collections.abc import Callable, Sequence

from halden.backend import CompileError, MatrixUnit, Triple
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import Adapter
from halden_vulkan.api import VulkanError, listed
from halden_vulkan.context import Context
from halden_vulkan.spirv.matrices import probe_module
from halden_vulkan.stream import VulkanStream

#: The row and column that each bit adds, as in `MatrixUnit`.
Bits = tuple[tuple[int, int], ...]

#: Each type of operand: its name, and the feature that it needs.
_OPERANDS = {
    vk.COMPONENT_TYPE_FLOAT16_KHR: ("float16", "shaderFloat16"),
    vk.COMPONENT_TYPE_BFLOAT16_KHR: ("bfloat16", "shaderBFloat16CooperativeMatrix"),
}
#: Each fragment of an operand must start at a multiple of 16 bytes.
_LEAST_EXTENT = 8


def find_units(context: Context, new_stream: Callable[[], VulkanStream]) -> tuple[MatrixUnit, ...]:
    """The largest first."""
    offered = _offered(context.adapter)
    if not offered:
        return ()
    with contextlib.closing(new_stream()) as stream:
        fragments = dict.fromkeys(shape[:2] for _, shape in offered)
        held = {each: _probe(context, stream, *each) for each in fragments}
    items = context.adapter.subgroups.size
    return tuple(
        MatrixUnit(dtype=dtype, shape=shape, items=bits[0], elements=bits[1])
        for dtype, shape in offered
        if (bits := layout(held[shape[:2]], shape[1], items))
    )


def _offered(adapter: Adapter) -> list[tuple[str, Triple]]:
    """The operand type and shape of each product that a subgroup can add to float32 sums."""
    if not adapter.has_matrices:
        return []
    try:
        query = adapter.api.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR
    except VulkanError:
        # A loader that is older than the extension may not pass the command on.
        return []
    found = set()
    for each in listed(vk.CooperativeMatrixPropertiesKHR, query, adapter.handle):
        dtype, feature = _OPERANDS.get(each.AType, ("", ""))
        shape = each.MSize, each.NSize, each.KSize
        if (
            feature in adapter.features
            and each.BType == each.AType
            and each.CType == each.ResultType == vk.COMPONENT_TYPE_FLOAT32_KHR
            and each.scope == vk.SCOPE_SUBGROUP_KHR
            and not each.saturatingAccumulation
            and all(extent >= _LEAST_EXTENT and extent.bit_count() == 1 for extent in shape)
        ):
            found.add((dtype, shape))
    return sorted(found, key=lambda each: (math.prod(each[1]), each), reverse=True)


def _probe(context: Context, stream: VulkanStream, rows: int, columns: int) -> list[float]:
    """The index in C order of each sum that each item holds, or -1 where it gave none."""
    subgroups, count = context.adapter.subgroups, rows * columns
    code = probe_module(rows, columns, subgroups.size)
    try:
        pipeline = context.pipelines.create_generated(code, (), subgroups.request(subgroups.size))
    except CompileError:
        return [-1] * count
    block = context.allocator.allocate(8 * count, "mapped")
    assert block.host is not None
    numbers = (ctypes.c_float * (2 * count)).from_address(block.host)
    numbers[:] = [*range(count), *[-1] * count]
    addresses = struct.pack("=2Q", block.address, block.address + 4 * count)
    with stream.lock:
        stream.timeline.encoder().run(pipeline, addresses, (1, 1, 1))
        stream.timeline.queued()
    done = stream.record()
    while not done.wait(0.1):
        pass
    # After an interrupt the shader may still be running, so only this path frees what it uses.
    held = list(numbers[count:])
    context.allocator.free(block)
    context.pipelines.destroy(pipeline)
    return held


def layout(held: Sequence[float], columns: int, items: int) -> tuple[Bits, Bits] | None:
    """The `items` and `elements` of a `MatrixUnit` whose items hold these indices, if any does."""
    if sorted(held) != list(range(len(held))):
        return None
    steps = [int(held[1 << bit]) for bit in range(len(held).bit_length() - 1)]
    expected = [0]
    for step in steps:
        expected += [index + step for index in expected]
    if expected != list(held):
        return None
    bits = tuple(divmod(step, columns) for step in steps)
    element_bits = (len(held) // items).bit_length() - 1
    return bits[element_bits:], bits[:element_bits]
