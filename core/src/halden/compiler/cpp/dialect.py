"""All that the emitter writes that is not plain C++17."""

from collections.abc import Callable, Iterable

import attrs

from halden.compiler import ir


@attrs.frozen(kw_only=True)
class Dialect:
    """How a compiler spells what is not plain C++17. The defaults suit CUDA and HIP.

    A field that takes a name in braces below is a template for `str.format`, so its other braces
    are doubled. The rest are copied as they are. The types `i8` to `i64`, `u8` to `u64`, `f32` and
    `f64` are defined ahead of the prelude, with `long long` for 64 bits. Nothing is included.

    Declarations:

    - `prelude`: text to put ahead of the kernel, with whatever the other fields need.
    - `entry`: what comes before the name of an entry point whose groups have `{items}` threads.
    - `function`: what comes before the result type of every other function.
    - `shared`: what comes before the declaration of an array in shared memory.
    - `max_static_shared`: the most bytes of shared arrays that the compiler lets a kernel declare,
      or None for no limit. Beyond that they go in one `extern` array, and each launch must be given
      `dynamic_shared_bytes` of dynamic shared memory.

    Threads:

    - `local_id`, `group_id`: the index of the thread in its group, and of the group in the grid,
      along `{axis}`, which is x, y or z.
    - `barrier`: a statement that does what `ir.Barrier` says.
    - `subgroup_size`: the lanes of a subgroup, a power of two up to 64. They must be consecutive
      threads of a group, with x varying fastest.
    - `shuffle`: the u32 `{value}` of the int `{lane}`. `{mask}` has a bit for each lane that the
      subgroup has, and `{lane}` is always one of those.
    - `ballot`: an integer with a bit for each lane whose bool `{value}` is true. It may use
      `{mask}`.
    - `reconverge`: a statement, or nothing, to put after each branch that has an atomic on system
      memory, such as the one that holds the host call's lock. Where lanes move in lock step, it
      keeps the compiler from moving that branch out of its loop.

    Memory:

    - `global_pointer`: a `void*` for the u64 `{address}`. It should tell the compiler that the
      memory is global.
    - `table_word`: the u64 `{value}`, which `TABLE_ENTRY` has read from its table. It is for hiding
      from a compiler where an address came from.
    - `atomic`: the name of a function that takes a pointer to global or shared memory and a value,
      and returns the old value. `{op}` is Add (on u32, u64, f32 and f64), Min or Max (on i32, u32,
      i64 and u64), or And, Or, Xor, Exch or CAS (on u32 and u64). CAS takes the expected value
      before the new one. An atomic load is a volatile read.
    - `system_atomic`: the same, with `{op}`, for memory whose `ir.Global.system` is set. It needs
      only Add, Exch and CAS, on u32.
    - `system_fence`: a statement that orders the thread's reads and writes as the host sees them.
      It goes before and after each of those updates, and after each such atomic load.
    - `copy_bytes`: the name of a function like `memcpy`, through which bits change their type.
    - `max_static_shared`: the most bytes of shared arrays that the compiler lets a kernel declare,
      if the device has more. Past it they lie in dynamic shared memory, of which each launch must
      be given `dynamic_shared_bytes`.

    Numbers:

    - `narrow_result`: the u32 `{value}` of an operation on 8 or 16 bits, or of a conversion to 8,
      before it is cut down. It is for keeping a compiler from doing that in fewer bits.
    - `half_to_float`: the f32 for the u16 `{bits}` of a float16.
    - `float_to_half`: the u16 bits of the float16 that is nearest to the f32 `{value}`, with ties
      to even.
    - `math`: the name of the function `{name}` of C's math library, where `{suffix}` is "f" for
      float32 and empty for float64. It needs fabs, `ir.PRIMITIVE_MATH`, and the `native_math` that
      `to_grid` was given.
    - `approximate`: the name of the function `{name}` of `ir.APPROXIMATE_MATH`. It needs those in
      that `native_math`.
    - `popcount`, `clz`: the one bits, and the leading zero bits, of a u64 `{value}`. For `clz` it
      is not zero.

    Only for a device whose `TileSupport` offers them:

    - `async_copy`: a statement that does what `ir.AsyncCopy` says, to the shared `{pointer}` from
      the u64 `{address}`, with the bool `{present}`.
    - `await_copies`: a statement that does what `ir.AwaitCopies` says, with the number `{pending}`.
    - `matrix_multiply`: a function that gives the lines of an `ir.MatrixMultiply`, which get a
      scope of their own. It takes that statement and four pieces of C++: the array of sums, `u16`
      pointers to the left and the right operand, and the thread's u32 index in its group.
    """

    subgroup_size: int
    shuffle: str
    ballot: str
    half_to_float: str
    float_to_half: str
    prelude: str = ""
    global_pointer: str = "(void*){address}"
    entry: str = 'extern "C" __global__ void __launch_bounds__({items})'
    function: str = "static __device__ __forceinline__"
    shared: str = "__shared__"
    barrier: str = "__syncthreads()"
    local_id: str = "threadIdx.{axis}"
    group_id: str = "blockIdx.{axis}"
    atomic: str = "atomic{op}"
    system_atomic: str = "atomic{op}_system"
    system_fence: str = "__threadfence_system()"
    reconverge: str = ""
    math: str = "{name}{suffix}"
    popcount: str = "__popcll({value})"
    clz: str = "__clzll((i64){value})"
    copy_bytes: str = "memcpy"
    max_static_shared: int | None = None
    narrow_result: str = "{value}"
    approximate: str = "{name}"
    async_copy: str = ""
    await_copies: str = ""
    matrix_multiply: Callable[[ir.MatrixMultiply, str, str, str, str], Iterable[str]] | None = None
    table_word: str = "{value}"
