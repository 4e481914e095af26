"""What one physical device can do, and the features to ask for when it is opened."""

import ctypes
import os
from typing import Any, Literal

from halden.backend import DeviceInfo, DriverUnavailableError, Feature, Limits
from halden_vulkan import declarations as vk
from halden_vulkan.api import Commands, chain, listed
from halden_vulkan.settings import TargetSetting
from halden_vulkan.subgroup_size import SubgroupSizes
from halden_vulkan.target import Target

VULKAN_1_2 = 1 << 22 | 2 << 12
VULKAN_1_3 = 1 << 22 | 3 << 12

_REQUIRED = ("shaderInt64", "bufferDeviceAddress", "timelineSemaphore")
#: The SPIR-V capabilities that each optional feature allows.
_CAPABILITIES = {
    "robustBufferAccess": (),
    "shaderInt64": ("Int64",),
    "shaderInt16": ("Int16",),
    "shaderInt8": ("Int8",),
    "shaderFloat64": ("Float64",),
    "shaderFloat16": ("Float16",),
    "storageBuffer16BitAccess": ("StorageBuffer16BitAccess",),
    "uniformAndStorageBuffer16BitAccess": ("UniformAndStorageBuffer16BitAccess",),
    "storagePushConstant16": ("StoragePushConstant16",),
    "storageBuffer8BitAccess": ("StorageBuffer8BitAccess",),
    "uniformAndStorageBuffer8BitAccess": ("UniformAndStorageBuffer8BitAccess",),
    "storagePushConstant8": ("StoragePushConstant8",),
    "variablePointersStorageBuffer": ("VariablePointersStorageBuffer",),
    "variablePointers": ("VariablePointers",),
    "shaderBufferInt64Atomics": ("Int64Atomics",),
    "shaderSharedInt64Atomics": (),
    "shaderSubgroupExtendedTypes": (),
    "scalarBlockLayout": (),
    "uniformBufferStandardLayout": (),
    "timelineSemaphore": (),
    "bufferDeviceAddress": ("PhysicalStorageBufferAddresses",),
    "vulkanMemoryModel": ("VulkanMemoryModel",),
    "vulkanMemoryModelDeviceScope": ("VulkanMemoryModelDeviceScope",),
    "subgroupSizeControl": (),
    "computeFullSubgroups": (),
    "maintenance4": (),
    "shaderZeroInitializeWorkgroupMemory": (),
    "shaderIntegerDotProduct": (
        "DotProduct",
        "DotProductInputAll",
        "DotProductInput4x8Bit",
        "DotProductInput4x8BitPacked",
    ),
    "shaderBufferFloat32Atomics": (),
    "shaderSharedFloat32Atomics": (),
    "shaderBufferFloat64Atomics": (),
    "shaderSharedFloat64Atomics": (),
    "shaderBufferFloat32AtomicAdd": ("AtomicFloat32AddEXT",),
    "shaderSharedFloat32AtomicAdd": (),
    "shaderBufferFloat64AtomicAdd": ("AtomicFloat64AddEXT",),
    "shaderSharedFloat64AtomicAdd": (),
    "shaderFloatControls2": ("FloatControls2",),
    "cooperativeMatrix": ("CooperativeMatrixKHR",),
    "shaderBFloat16Type": ("BFloat16TypeKHR",),
    "shaderBFloat16CooperativeMatrix": ("BFloat16CooperativeMatrixKHR",),
}
_SUBGROUP_CAPABILITIES = {
    vk.SUBGROUP_FEATURE_BASIC_BIT: "GroupNonUniform",
    vk.SUBGROUP_FEATURE_VOTE_BIT: "GroupNonUniformVote",
    vk.SUBGROUP_FEATURE_ARITHMETIC_BIT: "GroupNonUniformArithmetic",
    vk.SUBGROUP_FEATURE_BALLOT_BIT: "GroupNonUniformBallot",
    vk.SUBGROUP_FEATURE_SHUFFLE_BIT: "GroupNonUniformShuffle",
    vk.SUBGROUP_FEATURE_SHUFFLE_RELATIVE_BIT: "GroupNonUniformShuffleRelative",
    vk.SUBGROUP_FEATURE_CLUSTERED_BIT: "GroupNonUniformClustered",
    vk.SUBGROUP_FEATURE_QUAD_BIT: "GroupNonUniformQuad",
}
_KERNEL_SUBGROUP_CAPABILITIES = frozenset(
    f"GroupNonUniform{kind}" for kind in ("", "Vote", "Arithmetic", "Ballot", "Shuffle")
)
#: Each float control's name in SPIR-V, and in the device's properties.
_FLOAT_CONTROLS = {
    "SignedZeroInfNanPreserve": "shaderSignedZeroInfNanPreserveFloat",
    "DenormPreserve": "shaderDenormPreserveFloat",
    "DenormFlushToZero": "shaderDenormFlushToZeroFloat",
    "RoundingModeRTE": "shaderRoundingModeRTEFloat",
    "RoundingModeRTZ": "shaderRoundingModeRTZFloat",
}
_ATOMIC_FLOAT = "VK_EXT_shader_atomic_float"
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_FLOAT_CONTROLS_2 = "VK_KHR_shader_float_controls2"
_MATRICES = "VK_KHR_cooperative_matrix"
_BFLOAT16 = "VK_KHR_shader_bfloat16"
MEMORY_BUDGET = "VK_EXT_memory_budget"
#: Enabled wherever they are offered. Vulkan demands that of the last, which MoltenVK has.
_EXTENSIONS = (
    _ATOMIC_FLOAT,
    _SIZE_CONTROL,
    _FLOAT_CONTROLS_2,
    _MATRICES,
    _BFLOAT16,
    MEMORY_BUDGET,
    "VK_KHR_shader_non_semantic_info",
    "VK_KHR_portability_subset",
)
#: What a kernel with cooperative matrices needs.
_MATRIX_FEATURES = frozenset(
    {
        "cooperativeMatrix",
        "computeFullSubgroups",
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    }
)
_APPLE_VENDOR_ID = 0x106B
_NVIDIA_VENDOR_ID = 0x10DE


def version_text(version: int) -> str:
    return f"{version >> 22 & 0x7F}.{version >> 12 & 0x3FF}.{version & 0xFFF}"


class Adapter:
    """A VkPhysicalDevice. Unless `lacks` is empty, only `name` and `kind` may be read."""

    def __init__(
        self, api: Commands, handle: int, highest_version: int, setting: TargetSetting
    ) -> None:
        self.api = api
        self.handle = handle
        self._chosen_target = setting.target
        self._hidden = setting.hidden
        self.properties = vk.PhysicalDeviceProperties()
        api.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.name: str = self.properties.deviceName.decode(errors="replace")
        self.kind = _kind(self.properties.deviceType)
        self.limits = self.properties.limits
        self._hidden.edit(self.limits)
        self.version: int = min(self.properties.apiVersion, highest_version)
        if self.version < VULKAN_1_2:
            self.lacks = [f"Vulkan 1.2 (it has {version_text(self.version)})"]
            return

        offered = listed(
            vk.ExtensionProperties, api.vkEnumerateDeviceExtensionProperties, handle, None
        )
        names = {each.extensionName.decode() for each in offered}
        if self.version >= VULKAN_1_3:
            # It is part of that version, and its structures may not go beside the version's own.
            names.discard(_SIZE_CONTROL)
        if self.properties.vendorID != _NVIDIA_VENDOR_ID:
            # Only `Target.contract` uses it.
            names.discard(_FLOAT_CONTROLS_2)
        self.extensions = [
            name for name in _EXTENSIONS if name in names and not self._hidden.covers(name)
        ]
        self._query_features()
        self._query_properties()
        self.memory = vk.PhysicalDeviceMemoryProperties()
        api.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)
        self._choose_queue_family()
        self.lacks = [name for name in _REQUIRED if name not in self.features]
        if self.queue_count == 0:
            self.lacks.append("a compute queue")

    def _query_features(self) -> None:
        """Leaves in `feature_chain` exactly the features to enable."""
        extended: list[vk.Tagged] = [
            vk.PhysicalDeviceVulkan11Features(),
            vk.PhysicalDeviceVulkan12Features(),
        ]
        if self.version >= VULKAN_1_3:
            extended.append(vk.PhysicalDeviceVulkan13Features())
        if _ATOMIC_FLOAT in self.extensions:
            extended.append(vk.PhysicalDeviceShaderAtomicFloatFeaturesEXT())
        if _SIZE_CONTROL in self.extensions:
            extended.append(vk.PhysicalDeviceSubgroupSizeControlFeatures())
        if _FLOAT_CONTROLS_2 in self.extensions:
            extended.append(vk.PhysicalDeviceShaderFloatControls2Features())
        if _MATRICES in self.extensions:
            extended.append(vk.PhysicalDeviceCooperativeMatrixFeaturesKHR())
        if _BFLOAT16 in self.extensions:
            extended.append(vk.PhysicalDeviceShaderBfloat16FeaturesKHR())
        self.feature_chain = chain(vk.PhysicalDeviceFeatures2(), *extended)
        self.api.vkGetPhysicalDeviceFeatures2(self.handle, self.feature_chain)
        self._hidden.edit(self.feature_chain.features, *extended)
        self.features: set[str] = set()
        for structure in (self.feature_chain.features, *extended):
            for name, *_ in structure._fields_:
                if name in _CAPABILITIES and getattr(structure, name):
                    self.features.add(name)
                elif name not in {"sType", "pNext"}:
                    setattr(structure, name, 0)

    def _query_properties(self) -> None:
        self._v11 = vk.PhysicalDeviceVulkan11Properties()
        self._v12 = vk.PhysicalDeviceVulkan12Properties()
        self._v13 = vk.PhysicalDeviceVulkan13Properties()
        extended: list[vk.Tagged] = [self._v11, self._v12]
        # These two name their members about subgroups alike.
        sizes: vk.Tagged = self._v13
        if _SIZE_CONTROL in self.extensions:
            sizes = vk.PhysicalDeviceSubgroupSizeControlProperties()
        if _SIZE_CONTROL in self.extensions or self.version >= VULKAN_1_3:
            extended.append(sizes)
        query = chain(vk.PhysicalDeviceProperties2(), *extended)
        self.api.vkGetPhysicalDeviceProperties2(self.handle, query)
        if self._is_nvidia:
            # NVIDIA's driver honours this mode at every width, but reports only float16.
            for width in (16, 32, 64):
                setattr(self._v12, f"shaderDenormPreserveFloat{width}", 1)
        self._hidden.edit(*extended)
        self.subgroups = self._subgroup_sizes(sizes)

    def _subgroup_sizes(self, sizes: vk.Tagged) -> SubgroupSizes:
        """A driver that reports no range of sizes is taken to have only one."""
        default = self._v11.subgroupSize
        least, most = sizes.minSubgroupSize or default, sizes.maxSubgroupSize or default
        can_require = (
            "subgroupSizeControl" in self.features
            and sizes.requiredSubgroupSizeStages & vk.SHADER_STAGE_COMPUTE_BIT
        )
        return SubgroupSizes(
            default=default,
            least=least,
            # Apple's GPUs are always 32 wide. MoltenVK cannot ask Metal, and guesses a least of 4.
            varies=least != most and self.properties.vendorID != _APPLE_VENDOR_ID,
            max_required=sizes.maxComputeWorkgroupSubgroups if can_require else 0,
            can_require_full="computeFullSubgroups" in self.features,
        )

    def _choose_queue_family(self) -> None:
        """Prefers a family without graphics, where long kernels do not stall the display."""
        families = listed(
            vk.QueueFamilyProperties, self.api.vkGetPhysicalDeviceQueueFamilyProperties, self.handle
        )
        self._hidden.edit(*families)
        candidates = [
            (family.timestampValidBits == 0, family.queueFlags & vk.QUEUE_GRAPHICS_BIT, index)
            for index, family in enumerate(families)
            if family.queueFlags & vk.QUEUE_COMPUTE_BIT
        ]
        self.family: int = min(candidates)[2] if candidates else 0
        self.queue_count: int = families[self.family].queueCount if candidates else 0
        self.timestamp_bits: int = families[self.family].timestampValidBits if candidates else 0

    @property
    def driver(self) -> tuple[str, str]:
        """The driver's name and version."""
        name, version = self._v12.driverName, self._v12.driverInfo
        return name.decode(errors="replace"), version.decode(errors="replace")

    @property
    def is_lavapipe(self) -> bool:
        return bool(self._v12.driverID == vk.DRIVER_ID_MESA_LLVMPIPE)

    @property
    def has_matrices(self) -> bool:
        """Whether kernels can use cooperative matrices, in full subgroups of the declared width."""
        return self.features >= _MATRIX_FEATURES and self.subgroups.usable

    def _has_control(self, control: str, width: int) -> bool:
        return bool(getattr(self._v12, f"{_FLOAT_CONTROLS[control]}{width}"))

    @property
    def _float_widths(self) -> list[int]:
        return [n for n in (16, 32, 64) if n == 32 or f"shaderFloat{n}" in self.features]

    def float_controls(self) -> list[tuple[str, int]]:
        """The execution modes, each with a float width, that bring the device closest to IEEE."""
        wanted = {
            "SignedZeroInfNanPreserve": vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL,
            "DenormPreserve": self._v12.denormBehaviorIndependence,
            "RoundingModeRTE": self._v12.roundingModeIndependence,
        }
        usable = self._float_widths
        controls: list[tuple[str, int]] = []
        for control, independence in wanted.items():
            widths = [width for width in usable if self._has_control(control, width)]
            if widths != usable and independence != vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL:
                alone = independence == vk.SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY
                widths = [32] if alone and 32 in widths else []
            controls += [(control, width) for width in widths]
        return controls

    def _flushed_types(self) -> tuple[str, ...]:
        """Never float16: without the control, integer arithmetic converts it to float32."""
        controls = self.float_controls()
        return tuple(
            f"float{width}"
            for width in self._float_widths
            if width > 16 and ("DenormPreserve", width) not in controls
        )

    @property
    def _is_nvidia(self) -> bool:
        return bool(self._v12.driverID == vk.DRIVER_ID_NVIDIA_PROPRIETARY)

    def capabilities(self) -> frozenset[str]:
        """The SPIR-V capabilities that a module may declare."""
        allowed = {"Shader", "Matrix", "DeviceGroup"}
        for feature in self.features:
            allowed.update(_CAPABILITIES[feature])
        for bit, name in _SUBGROUP_CAPABILITIES.items():
            if self._v11.subgroupSupportedOperations & bit:
                allowed.add(name)
        for control in _FLOAT_CONTROLS:
            if any(self._has_control(control, width) for width in (16, 32, 64)):
                allowed.add(control)
        return frozenset(allowed)

    def target(self) -> Target:
        """All that the device can do."""
        limits, has = self.limits, self.features.issuperset
        half_controls = [control for control, width in self.float_controls() if width == 16]
        return Target(
            float16=has({"shaderFloat16"}) and len(half_controls) == 3,
            float64=has({"shaderFloat64"}),
            int8=has({"shaderInt8", "storageBuffer8BitAccess"}),
            int16=has({"shaderInt16", "storageBuffer16BitAccess"}),
            fadd32=has({"shaderBufferFloat32AtomicAdd", "shaderSharedFloat32AtomicAdd"}),
            fadd64=has({"shaderBufferFloat64AtomicAdd", "shaderSharedFloat64AtomicAdd"}),
            fma=self._is_nvidia,
            ieee=self.is_lavapipe,
            contract=self._is_nvidia and has({"shaderFloatControls2"}),
            push256=limits.maxPushConstantsSize >= 256,
            group256=self._max_group_items >= 256,
            grid31=limits.maxComputeWorkGroupCount[0] >= 2**31 - 1,
            software=self.kind == "software",
        )

    def _target_name(self) -> str:
        own, chosen = self.target(), self._chosen_target
        if chosen and not own.rank(chosen):
            raise DriverUnavailableError(
                f"HALDEN_VULKAN_TARGET asks for {chosen!r}, which {self.name} cannot run; "
                f"unset it, or keep to the abilities in {own.name!r}"
            )
        return chosen or own.name

    @property
    def _max_group_items(self) -> int:
        # The groups of Python kernels are laid out along x.
        limits = self.limits
        return int(min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]))

    @property
    def max_buffer(self) -> int:
        return int(min(self._v11.maxMemoryAllocationSize, self._v13.maxBufferSize or 2**63))

    @property
    def main_heap(self) -> int:
        """The index of the largest device-local heap."""
        heaps = self.memory.memoryHeaps
        local = vk.MEMORY_HEAP_DEVICE_LOCAL_BIT
        return max(
            range(self.memory.memoryHeapCount),
            key=lambda index: (heaps[index].flags & local, heaps[index].size),
        )

    def describe(self, ordinal: int) -> DeviceInfo:
        limits = self.limits
        memory = self.memory.memoryHeaps[self.main_heap].size
        present = {
            Feature.FLOAT16: True,
            Feature.FLOAT64: "shaderFloat64" in self.features,
            Feature.GROUPS: True,
            Feature.SUBGROUPS: self.capabilities() >= _KERNEL_SUBGROUP_CAPABILITIES
            and "shaderSubgroupExtendedTypes" in self.features
            and self.subgroups.usable,
            Feature.ATOMICS64: self.features
            >= {"shaderBufferInt64Atomics", "shaderSharedInt64Atomics"},
            Feature.TIMERS: self.timestamp_bits > 0,
            Feature.PRIORITIES: self.queue_count >= 3,
            Feature.EXECUTABLES: True,
            Feature.INDIRECT_DISPATCH: True,
        }
        return DeviceInfo(
            driver="vulkan",
            ordinal=ordinal,
            name=self.name,
            kind=self.kind,
            target=self._target_name(),
            limits=Limits(
                memory=memory,
                # A block needs a little room to align its start.
                max_allocation=(min(self.max_buffer, memory) - 256) // 256 * 256,
                max_group_items=self._max_group_items,
                max_group_size=_triple(limits.maxComputeWorkGroupSize),
                max_grid=_triple(limits.maxComputeWorkGroupCount),
                # Reporting a failure from a group takes a little.
                shared_memory=limits.maxComputeSharedMemorySize - 16,
                subgroup_size=self.subgroups.size,
                compute_units=self._compute_units(),
                max_binding=limits.maxStorageBufferRange,
                binding_alignment=limits.minStorageBufferOffsetAlignment,
            ),
            features=frozenset(feature for feature, has in present.items() if has),
            flushes_subnormals=self._flushed_types(),
        )

    def _compute_units(self) -> int:
        """Core Vulkan does not say, so this is 1 unless a vendor's extension does."""
        if self.kind == "software":
            return os.cpu_count() or 1
        nvidia = vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV()
        amd = vk.PhysicalDeviceShaderCorePropertiesAMD()
        # A driver skips the structures that it does not know, which leaves them zero.
        query = chain(vk.PhysicalDeviceProperties2(), nvidia if self._is_nvidia else amd)
        self.api.vkGetPhysicalDeviceProperties2(self.handle, query)
        arrays = amd.shaderEngineCount * amd.shaderArraysPerEngineCount
        return int(nvidia.shaderSMCount or arrays * amd.computeUnitsPerShaderArray or 1)


def _kind(device_type: int) -> Literal["discrete", "integrated", "software"]:
    if device_type == vk.PHYSICAL_DEVICE_TYPE_CPU:
        return "software"
    return "discrete" if device_type == vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU else "integrated"


def _triple(values: "ctypes.Array[Any]") -> tuple[int, int, int]:
    return values[0], values[1], values[2]
