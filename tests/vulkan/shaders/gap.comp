#version 450
layout(local_size_x = 1) in;
layout(binding = 0) readonly buffer Source { uint source[]; };
layout(binding = 2) writeonly buffer Target { uint target[]; };

void main() {
    target[gl_GlobalInvocationID.x] = source[gl_GlobalInvocationID.x] + source.length();
}
