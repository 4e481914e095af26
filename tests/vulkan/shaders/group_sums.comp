#version 450
// Two sets, a gap in the numbers, a uniform buffer, and a group size that the caller may choose.
layout(local_size_x = 32, local_size_x_id = 7) in;
layout(set = 0, binding = 3) readonly buffer Values { int values[]; };
layout(set = 1, binding = 0) uniform Settings { ivec4 scale; };
layout(set = 1, binding = 1) buffer Sums { int sums[]; };
shared int partial[128];

int scaled(int value) {
    switch (scale.y) {
        case 0: return value * scale.x;
        case 1: return abs(value);
        default: return 0;
    }
}

void main() {
    uint own = gl_LocalInvocationID.x;
    partial[own] = scaled(values[gl_GlobalInvocationID.x]);
    for (uint step = gl_WorkGroupSize.x / 2; step > 0; step /= 2) {
        barrier();
        if (own < step) partial[own] += partial[own + step];
    }
    if (own == 0) atomicAdd(sums[gl_WorkGroupID.x], partial[0]);
}
