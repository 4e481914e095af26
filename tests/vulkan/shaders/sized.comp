#version 450
layout(local_size_x = ITEMS) in;
layout(binding = BINDING) buffer Data { uint data[]; };
shared uint scratch[SHARED];

void main() {
    scratch[data[0]] = 1;
    barrier();
    data[1] = scratch[data[2]];
}
