"""Precompiled SPIR-V. A dispatch's flat list of bindings maps to descriptor sets in order."""

from __future__ import annotations

import math
import shutil
import subprocess
from collections.abc import Mapping, Sequence

import attrs

from halden.backend import (
    CompileError,
    Executable,
    Export,
    Function,
    InvalidExecutableError,
    Triple,
    UnsupportedError,
)
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import VULKAN_1_3
from halden_vulkan.context import Context
from halden_vulkan.pipelines import Binding, Pipeline
from halden_vulkan.spirv.parser import corrupt
from halden_vulkan.spirv.reflection import EntryPoint, Reflection

#: Drivers size tables by the highest binding number.
MAX_BINDING_NUMBER = 1023
#: Extensions that need nothing of the device beyond the capabilities that they add.
_EXTENSIONS = {
    f"SPV_{name}"
    for name in (
        "EXT_physical_storage_buffer", "EXT_shader_atomic_float_add", "GOOGLE_decorate_string",
        "KHR_16bit_storage", "KHR_8bit_storage", "KHR_device_group", "KHR_float_controls",
        "KHR_integer_dot_product", "KHR_no_integer_wrap_decoration", "KHR_non_semantic_info",
        "KHR_physical_storage_buffer", "KHR_storage_buffer_storage_class", "KHR_variable_pointers",
        "KHR_vulkan_memory_model",
    )
}  # fmt: skip
_VALIDATOR_SECONDS = 60


@attrs.frozen
class Slot:
    """One descriptor: which of the dispatch's bindings it takes, and how much of it at most."""

    index: int
    max_size: int
    writes: bool


class VulkanFunction(Function):
    def __init__(
        self, export: Export, alignment: int, pipeline: Pipeline, slots: Sequence[Slot]
    ) -> None:
        super().__init__(export, alignment)
        self.pipeline = pipeline
        #: One for each binding of the pipeline's layout.
        self.slots = slots
        self.storage_only = all(
            each.type == vk.DESCRIPTOR_TYPE_STORAGE_BUFFER for each in pipeline.layout.bindings
        )


class VulkanExecutable(Executable):
    def __init__(self, context: Context, data: bytes, exports: Sequence[Export] | None) -> None:
        self._context = context
        self._functions: dict[str, VulkanFunction] = {}
        module = Reflection(data)
        self._check_support(module)
        wanted = dict.fromkeys(module.names) if exports is None else {e.name: e for e in exports}
        for name in wanted:
            if name not in module.names:
                raise InvalidExecutableError(
                    f"the SPIR-V module has no compute entry point {name!r}; it has "
                    + ", ".join(map(repr, module.names))
                )
        entries = [module.entry_point(name) for name in wanted]
        _validate(module.parsed.code, context.adapter.version)
        try:
            for entry in entries:
                self._functions[entry.name] = self._load(
                    module.parsed.code, entry, wanted[entry.name]
                )
        except BaseException:
            self.close()
            raise

    @property
    def functions(self) -> Mapping[str, Function]:
        return self._functions

    def close(self) -> None:
        while self._functions:
            self._context.pipelines.destroy(self._functions.popitem()[1].pipeline)

    def _check_support(self, module: Reflection) -> None:
        context = self._context
        newest = (1, 6) if context.adapter.version >= VULKAN_1_3 else (1, 5)
        if not (1, 0) <= module.parsed.version <= newest:
            raise InvalidExecutableError(
                "the module is SPIR-V {}.{}, and {} takes 1.0 to {}.{}".format(
                    *module.parsed.version, context.info.uri, *newest
                )
            )
        missing = (module.capabilities - context.capabilities) | (module.extensions - _EXTENSIONS)
        # Only generated kernels are held to the shapes and subgroups that this one demands.
        missing |= module.capabilities & {"CooperativeMatrixKHR"}
        missing |= {
            name
            for name in module.imports
            if name != "GLSL.std.450" and not name.startswith("NonSemantic.")
        }
        if missing:
            raise InvalidExecutableError(
                f"the SPIR-V module needs {', '.join(sorted(missing))}, which {context.info.uri} "
                "does not offer; build it for a plainer target"
            )

    def _load(self, code: bytes, entry: EntryPoint, given: Export | None) -> VulkanFunction:
        limits = self._context.adapter.limits
        export = complete(entry, given)
        assert export.group_size is not None
        assert export.access is not None
        self._check_limits(entry, export.group_size)
        bindings, slots = [], []
        alignment = 1
        for index, buffer in zip(_indices(entry, export.bindings), entry.buffers, strict=True):
            kind, max_size = vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, limits.maxStorageBufferRange
            if buffer.uniform:
                kind, max_size = vk.DESCRIPTOR_TYPE_UNIFORM_BUFFER, limits.maxUniformBufferRange
                alignment = limits.minUniformBufferOffsetAlignment
            bindings.append(Binding(buffer.set, buffer.number, kind))
            slots.append(Slot(index, max_size, export.access[index] != "read"))
        constants = {
            extent.constant: size
            for extent, size in zip(entry.group, export.group_size, strict=True)
            if extent.constant is not None
        }
        pipelines = self._context.pipelines
        layout = pipelines.layout(tuple(bindings))
        try:
            pipeline = pipelines.create(code, entry.name, layout, list(constants.items()))
        except CompileError as error:
            raise InvalidExecutableError(str(error)) from None
        return VulkanFunction(export, alignment, pipeline, slots)

    def _check_limits(self, entry: EntryPoint, group_size: Triple) -> None:
        limits, buffers = self._context.adapter.limits, entry.buffers
        uniforms = sum(each.uniform for each in buffers)
        needs = [
            ("items in a group", math.prod(group_size), limits.maxComputeWorkGroupInvocations),
            *zip(
                (f"items along {axis}" for axis in "xyz"),
                group_size,
                limits.maxComputeWorkGroupSize,
                strict=True,
            ),
            ("bytes of shared memory", entry.shared_bytes, limits.maxComputeSharedMemorySize),
            ("bytes of push constants", entry.constant_bytes, limits.maxPushConstantsSize),
            (
                "storage buffers",
                len(buffers) - uniforms,
                limits.maxPerStageDescriptorStorageBuffers,
            ),
            ("uniform buffers", uniforms, limits.maxPerStageDescriptorUniformBuffers),
            (
                "descriptor sets",
                max((b.set + 1 for b in buffers), default=0),
                limits.maxBoundDescriptorSets,
            ),
            (
                "as a binding number",
                max((b.number for b in buffers), default=0),
                MAX_BINDING_NUMBER,
            ),
        ]
        for what, needed, limit in needs:
            if needed > limit:
                uri = self._context.info.uri
                raise InvalidExecutableError(
                    f"{entry.name} has {needed} {what}; the limit on {uri} is {limit}"
                )


def _indices(entry: EntryPoint, count: int) -> Sequence[int]:
    """Where each of the entry point's buffers is among `count` bindings.

    A caller may also pass bindings for the numbers that a module with one set leaves out.
    """
    buffers = entry.buffers
    if count == len(buffers):
        return range(count)
    if buffers and buffers[-1].set == 0 and count == buffers[-1].number + 1:
        return [buffer.number for buffer in buffers]
    raise InvalidExecutableError(
        f"{entry.name} takes {len(buffers)} bindings, but its export says {count}"
    )


def complete(entry: EntryPoint, given: Export | None) -> Export:
    """The export with all filled in, after checking what was given against the module."""
    words = -(-entry.constant_bytes // 4)
    export = given or Export(entry.name, len(entry.buffers), words)
    declared = dict(zip(_indices(entry, export.bindings), entry.buffers, strict=True))
    if export.constants != words:
        raise InvalidExecutableError(
            f"{entry.name} takes {words} 32-bit constants, but its export says {export.constants}"
        )
    if export.shared_memory:
        raise UnsupportedError(
            f"{entry.name}: Vulkan has no dynamic shared memory; declare it in the shader"
        )
    x, y, z = (extent.size for extent in entry.group)
    group_size = export.group_size or (x, y, z)
    chosen: dict[int | None, int] = {}
    for extent, size in zip(entry.group, group_size, strict=True):
        fixed = extent.size if extent.constant is None else chosen.setdefault(extent.constant, size)
        if size != fixed:
            raise InvalidExecutableError(
                f"{entry.name} has groups of {(x, y, z)}, but its export says {group_size}"
            )
    access = export.access or tuple(
        declared[index].access if index in declared else "read" for index in range(export.bindings)
    )
    return attrs.evolve(export, group_size=group_size, access=access)


def _validate(code: bytes, version: int) -> None:
    """Asks Khronos' validator too, where it is installed, since it knows every rule."""
    program = shutil.which("spirv-val")
    if program is None:
        return
    environment = "vulkan1.3" if version >= VULKAN_1_3 else "vulkan1.2"
    command = [program, "--target-env", environment, "--scalar-block-layout", "-"]
    try:
        done = subprocess.run(
            command, input=code, capture_output=True, timeout=_VALIDATOR_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return
    report = done.stderr.decode(errors="replace").strip()
    # A validator that is too old for these options fails without naming a line.
    if done.returncode < 0 or report.startswith("error: line"):
        raise corrupt(f"spirv-val says: {report[:1000] or 'it crashed'}")
