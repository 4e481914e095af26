"""Turns SPIR-V into pipelines. Layouts are shared, and the driver's own code is kept on disk."""

import ctypes
import hashlib
import threading
from collections.abc import Sequence

import attrs

from halden.backend import CompileError, cache, guard_lock
from halden_vulkan import declarations as vk
from halden_vulkan.adapter import Adapter
from halden_vulkan.api import Commands, VulkanError, argument, array, chain
from halden_vulkan.settings import dump
from halden_vulkan.spirv.linkage import ON_LAVAPIPE
from halden_vulkan.subgroup_size import SubgroupRequest

#: The size of the header that even an empty pipeline cache has.
_EMPTY_CACHE_BYTES = 32


@attrs.frozen(order=True)
class Binding:
    set: int
    number: int
    #: A VkDescriptorType.
    type: int


@attrs.frozen(eq=False)
class Layout:
    handle: ctypes.c_uint64
    #: A VkDescriptorSetLayout for each set from zero.
    sets: tuple[int, ...]
    bindings: tuple[Binding, ...]
    #: `handle`, for `HotCommands`.
    argument: object


@attrs.frozen(eq=False)
class Pipeline:
    handle: ctypes.c_uint64
    layout: Layout


class Pipelines:
    """Makes the pipelines of one device, on any thread."""

    def __init__(self, api: Commands, adapter: Adapter) -> None:
        self._api = api
        self._adapter = adapter
        # Guards `_layouts`. No other lock is taken under it.
        self._lock = guard_lock(threading.Lock())
        self._layouts: dict[tuple[Binding, ...], Layout] = {}

    def layout(self, bindings: tuple[Binding, ...] = ()) -> Layout:
        """The layout with these bindings and all the push constants that the device has."""
        with self._lock:
            if bindings not in self._layouts:
                self._layouts[bindings] = self._create_layout(bindings)
            return self._layouts[bindings]

    def _create_layout(self, bindings: tuple[Binding, ...]) -> Layout:
        api, stage = self._api, vk.SHADER_STAGE_COMPUTE_BIT
        sets = []
        for index in range(max((binding.set + 1 for binding in bindings), default=0)):
            members = [(each.number, each.type, 1, stage) for each in bindings if each.set == index]
            described = vk.DescriptorSetLayoutCreateInfo(
                bindingCount=len(members), pBindings=array(vk.DescriptorSetLayoutBinding, members)
            )
            sets.append(api.create(api.vkCreateDescriptorSetLayout, described))
        constants = vk.PushConstantRange(stage, 0, self._adapter.limits.maxPushConstantsSize)
        info = vk.PipelineLayoutCreateInfo(
            setLayoutCount=len(sets),
            pSetLayouts=array(ctypes.c_uint64, sets),
            pushConstantRangeCount=1,
            pPushConstantRanges=ctypes.pointer(constants),
        )
        handle = ctypes.c_uint64(api.create(api.vkCreatePipelineLayout, info))
        return Layout(handle, tuple(sets), bindings, argument(handle))

    def create(
        self,
        code: bytes,
        entry: str,
        layout: Layout,
        constants: Sequence[tuple[int, int]] = (),
        subgroups: SubgroupRequest | None = None,
    ) -> Pipeline:
        """`constants` pairs specialization ids with 32-bit values. `code` must be valid."""
        api, device = self._api, self._api.handle
        properties = self._adapter.properties
        driver = bytes(properties.pipelineCacheUUID), properties.deviceID, properties.driverVersion
        settings = repr(("vulkan pipeline", driver, entry, layout.bindings, constants, subgroups))
        key = hashlib.sha256(settings.encode() + code).hexdigest()
        stored = cache.fetch(key) or b""

        stage = vk.PipelineShaderStageCreateInfo(
            stage=vk.SHADER_STAGE_COMPUTE_BIT,
            pName=entry.encode(),
            pSpecializationInfo=ctypes.pointer(_specialization(constants)),
        )
        if subgroups and subgroups.full:
            stage.flags = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        if subgroups and subgroups.size:
            required = vk.PipelineShaderStageRequiredSubgroupSizeCreateInfo
            chain(stage, required(requiredSubgroupSize=subgroups.size))
        words = (ctypes.c_uint32 * (len(code) // 4)).from_buffer_copy(code)
        native_cache, handle = 0, ctypes.c_uint64()
        try:
            module = vk.ShaderModuleCreateInfo(codeSize=len(code), pCode=words)
            stage.module = api.create(api.vkCreateShaderModule, module)
            data = ctypes.cast(ctypes.c_char_p(stored), ctypes.c_void_p)
            initial = vk.PipelineCacheCreateInfo(initialDataSize=len(stored), pInitialData=data)
            native_cache = api.create(api.vkCreatePipelineCache, initial)
            info = vk.ComputePipelineCreateInfo(stage=stage, layout=layout.handle)
            api.vkCreateComputePipelines(device, native_cache, 1, info, None, handle)
            if not stored:
                self._store(key, native_cache)
        except VulkanError as error:
            raise CompileError(f"{self._adapter.name} refused the shader: {error}") from None
        finally:
            api.vkDestroyPipelineCache(device, native_cache, None)
            api.vkDestroyShaderModule(device, stage.module, None)
        return Pipeline(handle, layout)

    def create_generated(
        self,
        code: bytes,
        constants: Sequence[tuple[int, int]] = (),
        subgroups: SubgroupRequest | None = None,
    ) -> Pipeline:
        """The pipeline of a module that the plugin wrote, which has no bindings."""
        dump(f"{hashlib.sha256(code).hexdigest()[:16]}.spv", code)
        constants = *constants, (ON_LAVAPIPE, int(self._adapter.is_lavapipe))
        return self.create(code, "main", self.layout(), constants, subgroups)

    def _store(self, key: str, native_cache: int) -> None:
        api, size = self._api, ctypes.c_size_t()
        api.vkGetPipelineCacheData(api.handle, native_cache, size, None)
        if size.value > _EMPTY_CACHE_BYTES:
            data = ctypes.create_string_buffer(size.value)
            api.vkGetPipelineCacheData(api.handle, native_cache, size, data)
            cache.store(key, data.raw[: size.value])

    def destroy(self, pipeline: Pipeline) -> None:
        self._api.vkDestroyPipeline(self._api.handle, pipeline.handle, None)


def _specialization(constants: Sequence[tuple[int, int]]) -> vk.SpecializationInfo:
    entries = [(number, 4 * index, 4) for index, (number, _) in enumerate(constants)]
    values = array(ctypes.c_uint32, [value for _, value in constants])
    return vk.SpecializationInfo(
        len(entries),
        array(vk.SpecializationMapEntry, entries),
        ctypes.sizeof(values),
        ctypes.cast(values, ctypes.c_void_p),
    )
