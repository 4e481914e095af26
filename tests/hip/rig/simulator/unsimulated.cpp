// What the HIP runtime links but halden never makes it call: images, sharing between processes,
// managed and virtual memory. Each is defined under its link name, whatever its parameters.

#include "simulator.h"

#define UNSIMULATED(name)                       \
  void unsimulated_##name() asm(#name);         \
  void unsimulated_##name() { rig::fail(#name " is not simulated"); }

UNSIMULATED(hsa_amd_coherency_set_type)
UNSIMULATED(hsa_amd_image_create)
UNSIMULATED(hsa_amd_interop_map_buffer)
UNSIMULATED(hsa_amd_interop_unmap_buffer)
UNSIMULATED(hsa_amd_ipc_memory_attach)
UNSIMULATED(hsa_amd_ipc_memory_create)
UNSIMULATED(hsa_amd_ipc_memory_detach)
UNSIMULATED(hsa_amd_memory_async_copy_rect)
UNSIMULATED(hsa_amd_queue_cu_set_mask)
UNSIMULATED(hsa_amd_svm_attributes_get)
UNSIMULATED(hsa_amd_svm_attributes_set)
UNSIMULATED(hsa_amd_svm_prefetch_async)
UNSIMULATED(hsa_amd_vmem_address_free)
UNSIMULATED(hsa_amd_vmem_address_reserve)
UNSIMULATED(hsa_amd_vmem_export_shareable_handle)
UNSIMULATED(hsa_amd_vmem_get_access)
UNSIMULATED(hsa_amd_vmem_handle_create)
UNSIMULATED(hsa_amd_vmem_handle_release)
UNSIMULATED(hsa_amd_vmem_import_shareable_handle)
UNSIMULATED(hsa_amd_vmem_map)
UNSIMULATED(hsa_amd_vmem_set_access)
UNSIMULATED(hsa_amd_vmem_unmap)
UNSIMULATED(hsa_executable_agent_global_variable_define)
UNSIMULATED(hsa_ext_image_create)
UNSIMULATED(hsa_ext_image_create_with_layout)
UNSIMULATED(hsa_ext_image_data_get_info)
UNSIMULATED(hsa_ext_image_destroy)
UNSIMULATED(hsa_ext_image_export)
UNSIMULATED(hsa_ext_image_import)
UNSIMULATED(hsa_ext_sampler_create)
UNSIMULATED(hsa_ext_sampler_destroy)
UNSIMULATED(hsa_memory_deregister)
UNSIMULATED(hsa_memory_register)
