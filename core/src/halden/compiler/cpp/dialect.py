"""All that the emitter writes that is not plain C++17."""

import attrs


@attrs.frozen(kw_only=True)
class Dialect:
    """Templates for `str.format`. The defaults are the spellings that CUDA and HIP share.

    The types `i8` to `i64`, `u8` to `u64`, `f32` and `f64` are defined ahead of the prelude, with
    `long long` for 64 bits. Nothing is included.
    """

    #: 32 or 64 lanes.
    subgroup_size: int
    #: The u32 `{value}` of the int `{lane}`. `{mask}` has a bit for each lane of the subgroup.
    shuffle: str
    #: An integer with a bit for each lane whose bool `{value}` is true. It may use `{mask}`.
    ballot: str
    #: The f32 for the u16 `{bits}` of a float16.
    half_to_float: str
    #: The u16 bits of the float16 that is nearest to the f32 `{value}`, with ties to even.
    float_to_half: str
    prelude: str = ""
    #: A `void*` for the u64 `{address}`. It should tell the compiler that the memory is global.
    global_pointer: str = "(void*){address}"
    #: What comes before the name of an entry point whose groups have `{items}` threads.
    entry: str = 'extern "C" __global__ void __launch_bounds__({items})'
    function: str = "static __device__ __forceinline__"
    shared: str = "__shared__"
    barrier: str = "__syncthreads()"
    #: `{axis}` is x, y or z.
    local_id: str = "threadIdx.{axis}"
    group_id: str = "blockIdx.{axis}"
    #: Names of functions that return the old value. `{op}` is Add (on u32, u64, f32 and f64), Min
    #: or Max (on i32, u32, i64 and u64), or And, Or, Xor, Exch or CAS (on u32 and u64).
    atomic: str = "atomic{op}"
    system_atomic: str = "atomic{op}_system"
    system_fence: str = "__threadfence_system()"
    #: A statement that lanes reach together, put after the branch that holds the host call's lock.
    #: Where lanes move in lock step, it keeps the compiler from moving that branch out of its loop.
    reconverge: str = ""
    #: The name of a function of C's math library. `{suffix}` is "f" for float32.
    math: str = "{name}{suffix}"
    #: Of a u64 `{value}`, which for `clz` is not zero.
    popcount: str = "__popcll({value})"
    clz: str = "__clzll((i64){value})"
    #: The name of a function like `memcpy`.
    copy_bytes: str = "memcpy"
    max_static_shared: int | None = None
