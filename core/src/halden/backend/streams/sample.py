"""`Device.sample_executable` in the C++ that CUDA and HIP share."""

from halden.records import Export

EXPORT = Export("sample", bindings=2, constants=3, group_size=(4, 3, 2))

SOURCE = """
extern "C" __global__ void sample(
    unsigned* dst, const unsigned* src, unsigned row, unsigned plane, unsigned scale
) {
    const unsigned x = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned y = blockIdx.y * blockDim.y + threadIdx.y;
    const unsigned z = blockIdx.z * blockDim.z + threadIdx.z;
    const unsigned i = x + y * row + z * plane;
    dst[i] += src[i] * scale;
}
"""
