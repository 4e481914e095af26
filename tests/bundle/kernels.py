"""The source of version1.halden, and of the bundles that the tests compile."""

import numpy as np

import halden as hal


def fetch(values, index):
    return values[index]


@hal.kernel
def gather(out, values, indices, *, scale=1.0):
    i = hal.global_id(0)
    out[i] = scale * fetch(values, indices[i])


@hal.kernel
def reverse_groups(data):
    tile = hal.shared(64, np.int32)
    tile[hal.local_id(0)] = data[hal.global_id(0)]
    hal.barrier()
    data[hal.global_id(0)] = tile[63 - hal.local_id(0)]
    if hal.global_id(0) == 0:
        print(f"reversed {hal.group_count(0)} groups")
