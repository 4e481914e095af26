"""Makes a device look plainer than it is, by editing what its driver reports.

The rest of the plugin reads only the edited reports. So what is hidden is not declared, not used
by generated code and not enabled, and the validation layer objects to any use of it.
"""

import ctypes
import re

import attrs

from halden_vulkan import declarations as vk

#: For each name, a pattern for the features, properties and extensions that it hides.
_PATTERNS = {
    "float16": r"shaderFloat16",
    "float64": r"shaderFloat64|shader\w+Float64Atomic\w+",
    "int8": r"shaderInt8|\w+8BitAccess|storagePushConstant8",
    "int16": r"shaderInt16|\w+16BitAccess|storagePushConstant16",
    "fadd32": r"shader\w+Float32Atomic\w+",
    "fadd64": r"shader\w+Float64Atomic\w+",
    "atomics64": r"shader\w+Int64Atomics",
    "subgroups": r"subgroupSupportedOperations",
    "subgroup_control": r"subgroupSizeControl|computeFullSubgroups|VK_EXT_subgroup_size_control",
    "subnormals": r"shaderDenormPreserve\w+",
    "float_controls": r"shader(Denorm|RoundingMode|SignedZero)\w+|VK_KHR_shader_float_controls2",
    "matrices": r"VK_KHR_cooperative_matrix|VK_KHR_shader_bfloat16",
    "timers": r"timestampValidBits",
    "extras": r"variablePointers\w*|scalarBlockLayout|vulkanMemoryModel\w*|VK_EXT_memory_budget",
}
#: What is left of a hidden property that Vulkan does not allow to be zero.
_REMAINDERS = {"subgroupSupportedOperations": vk.SUBGROUP_FEATURE_BASIC_BIT}
#: The least that Vulkan 1.2 allows.
_LEAST_LIMITS = {
    "maxPushConstantsSize": 128,
    "maxComputeSharedMemorySize": 16384,
    "maxComputeWorkGroupInvocations": 128,
    "maxComputeWorkGroupSize": (128, 128, 64),
    "maxComputeWorkGroupCount": (65535, 65535, 65535),
    "maxStorageBufferRange": 1 << 27,
    "minStorageBufferOffsetAlignment": 256,
}
NAMES = (*_PATTERNS, "limits", "vulkan13")


@attrs.frozen
class Hidden:
    """Some of `NAMES`."""

    names: frozenset[str] = frozenset()

    def covers(self, name: str) -> bool:
        """Whether the feature, property or extension with this Vulkan name is hidden."""
        return any(re.fullmatch(_PATTERNS[each], name) for each in self.names & _PATTERNS.keys())

    def edit(self, *reports: ctypes.Structure) -> None:
        """Changes structures that the driver has filled in."""
        if not self.names:
            return
        for report in reports:
            for name, *_ in report._fields_:
                if self.covers(name):
                    setattr(report, name, _REMAINDERS.get(name, 0))
                elif "limits" in self.names and name in _LEAST_LIMITS:
                    setattr(report, name, _LEAST_LIMITS[name])
