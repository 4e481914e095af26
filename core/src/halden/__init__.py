"""One Python program on CPU, CUDA, HIP and Vulkan devices."""
