"""Tensor cores, asynchronous copies and wide accesses, from hand-written IR."""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import halden as hal
from halden.backend import Launch, Type, codegen, ir
from halden.compiler.passes.shorthand import add, i64, mul
from halden.testing.direct import DirectDevice
from halden_cuda import binaries, dialect, tiles
from halden_cuda.driver import CudaDriver
from halden_cuda.target import Target

sys.path.insert(0, str(Path(__file__).parents[1] / "passes"))
from passes_products import LOCAL, Product, address, kernel_over, launch

UNITS = tiles.WARPGROUP_UNITS + tiles.WARP_UNITS
ORDERS = list(itertools.product([False, True], repeat=2))
SMALL = [
    Product(unit, (64, 64, 64) if unit.swizzled else (32, 24, 32), order)
    for unit in UNITS
    for order in ORDERS
]
#: Several panels and blocks of rows, the widest instruction and more, and static shared memory.
LARGE = [
    *(
        Product(tiles.WARPGROUP_UNITS[0], shape, order, Type.U16)
        for shape in [(128, 128, 64), (64, 128, 128), (64, 320, 64)]
        for order in ORDERS
    ),
    Product(tiles.WARPGROUP_UNITS[1], (64, 24, 64), (False, True)),
    Product(tiles.WARPGROUP_UNITS[1], (64, 64, 16), (True, False)),
    *(Product(tiles.WARP_UNITS[0], (64, 64, 64), order, Type.U16) for order in ORDERS),
]


def label(product):
    order = "".join("nt"[each] for each in product.transposed)
    return f"{product.unit.dtype}-{'x'.join(map(str, product.shape))}-{product.items}-{order}"


def one_entry(kernel):
    """The source, at half the cost to compile."""
    source, _ = dialect.generate_cuda(kernel)
    return source[: source.index("struct hal_table")]


def run_on(gpu, kernel, *arrays):
    """Runs one group, and gives the first array."""
    device = DirectDevice(gpu)
    try:
        function = device.load_stored(CudaDriver().compile(kernel, gpu.info.target), kernel.info)
        blocks, words = [device.allocate(each.nbytes) for each in arrays], []
        for block, array in zip(blocks, arrays, strict=True):
            device.write(block, array.tobytes())
            words += [block.address, array.size]
        stream = device.stream()
        stream.execute(Launch(function, (device.status, 1, *words)))
        stream.finish()
        return np.frombuffer(device.read(blocks[0], arrays[0].nbytes), arrays[0].dtype)
    finally:
        device.close()


@pytest.mark.parametrize("product", SMALL, ids=label)
def test_a_product_is_right_in_the_evaluator_and_compiles(compiler, product):
    kernel, (arrays, wanted) = product.kernel(), product.data()
    launch(codegen.PreparedKernel(kernel), *arrays)
    np.testing.assert_array_equal(arrays[0], wanted)
    target = Target(90 if product.unit.swizzled else 80)
    options = [*tiles.options(kernel, target), "-Xptxas=-warn-lmem-usage", "-Xptxas=-Werror"]
    assert binaries.registers(compiler.compile(one_entry(kernel), target, options, kernel.info))


@pytest.mark.parametrize("product", SMALL + LARGE, ids=label)
def test_a_product_is_right_on_the_gpu(gpu, product):
    if product.unit not in gpu.backend.tile_support().matrix_units:
        pytest.skip(f"{gpu.info.target} lacks this unit")
    kernel, (arrays, wanted) = product.kernel(), product.data()
    shared = sum(each.size * each.type.size for each in kernel.scratch if each.space == "shared")
    if shared > gpu.info.limits.shared_memory:
        pytest.skip(f"{gpu.info.target} has too little shared memory")
    np.testing.assert_array_equal(run_on(gpu, kernel, *arrays), wanted)


def test_an_absent_copy_ignores_its_address(gpu):
    if not gpu.backend.tile_support().async_copies:
        pytest.skip(f"{gpu.info.target} has no asynchronous copies")
    shared = ir.Scratch("shared0", Type.U32, 128, "shared")
    source, value = ir.Var("source0", Type.U64), ir.Var("value0", Type.U32)

    def build(out):
        own = ir.Global(out, Type.U32)
        return [
            ir.Load(value, own, LOCAL),
            ir.Store(shared, mul(LOCAL, 4), value),
            ir.Assign(source, ir.Cast(LOCAL, Type.U64)),
            ir.AsyncCopy(
                shared,
                mul(LOCAL, 4),
                ir.Global(source, Type.U32),
                ir.Compare("eq", value, ir.Const(0, Type.U32)),
            ),
            ir.AwaitCopies(0),
            ir.Load(value, shared, mul(LOCAL, 4)),
            ir.Store(own, LOCAL, value),
        ], [shared]

    assert not run_on(gpu, kernel_over([Type.U32], 32, build), np.ones(32, np.uint32)).any()


def test_wgmma_is_as_wide_as_it_can_be_and_waited_for_once(compiler):
    kernel = Product(tiles.WARPGROUP_UNITS[0], (64, 128, 64)).kernel(spread=True)
    source = one_entry(kernel)
    steps = re.findall(r"wgmma\.(fence|commit|wait|mma_async\S*)", source)
    wide = "mma_async.sync.aligned.m64n128k16.f32.f16.f16"
    assert steps == ["fence", *[wide] * 4, "commit", "wait"]
    assert source.count("fence.proxy.async") == source.count("__syncthreads") == 2
    # The small array that the kernel declares first would put the operands off their alignment.
    assert "hal_shared[] __attribute__((aligned(1024)))" in source
    assert re.findall(r"hal_shared \+ (\d+)", source) == ["65536", "0", "32768"]
    assert binaries.registers(CudaDriver().compile(kernel, "sm_90").code) <= 128
    with pytest.raises(hal.UnsupportedError, match="needs sm_90, not compute_90"):
        CudaDriver().compile(kernel, "compute_90")


def test_each_fragment_is_loaded_once_a_step():
    source = one_entry(Product(tiles.WARP_UNITS[0], (32, 32, 32)).kernel())
    assert (source.count("x4.shared"), source.count("x4.trans"), source.count("mma.sync")) == (
        4,
        4,
        16,
    )


@pytest.mark.parametrize(
    ("target", "units"),
    [
        ("sm_75", ()),
        ("sm_86", tiles.WARP_UNITS),
        ("sm_90", UNITS),
        ("compute_90", tiles.WARP_UNITS),
        ("sm_990", tiles.WARP_UNITS),
    ],
)
def test_only_what_can_be_compiled_is_offered(compiler, target, units):
    support = tiles.support(compiler.nearest(Target.parse(target)))
    assert (support.matrix_units, support.async_copies) == (units, bool(units))


def exchange(kind, width, size):
    """Each item takes the `width` elements of another, through a shared array of `size`."""
    odd = [ir.Scratch(f"odd{n}", Type.U8, 3, "shared") for n in range(2)]
    shared = ir.Scratch("shared0", kind, size, "shared")
    source, target = ir.Var("source0", Type.U64), ir.Var("target0", Type.U64)
    values = [ir.Var(f"value{n}", kind) for n in range(width)]

    def build(out, x):
        own, other = mul(LOCAL, width), add(mul(ir.Binary("xor", LOCAL, i64(5)), width), 64)
        read, written = (ir.Global(at, kind, alignment=4 * width) for at in (source, target))
        return [
            address(source, x, mul(own, 4)),
            address(target, out, mul(own, 4)),
            *(ir.Load(value, read, i64(n)) for n, value in enumerate(values)),
            *(ir.Store(shared, add(own, 64 + n), value) for n, value in enumerate(values)),
            ir.Barrier(),
            *(ir.Load(value, shared, add(other, n)) for n, value in enumerate(values)),
            *(ir.Store(written, i64(n), value) for n, value in enumerate(values)),
        ], [*odd, shared]

    return kernel_over([kind, kind], 128, build)


@pytest.mark.parametrize("size", [1024, 16384], ids=["static", "dynamic"])
@pytest.mark.parametrize(("kind", "width"), [(Type.F32, 4), (Type.U32, 4), (Type.F32, 2)], ids=str)
def test_adjacent_accesses_become_one(compiler, kind, width, size):
    kernel = exchange(kind, width, size)
    ptx = compiler.compile(one_entry(kernel), Target(90, ptx=True), kernel=kernel.info).decode()
    accesses = re.findall(r"\b(ld|st)\.(global|shared)(?:\.v(\d))?\.[bfu](\d+)", ptx)
    found = [(op, space, int(count or 1) * int(bits)) for op, space, count, bits in accesses]
    order = [("ld", "global"), ("st", "shared"), ("ld", "shared"), ("st", "global")]
    assert found == [(*each, 32 * width) for each in order]


@pytest.mark.parametrize("width", [2, 4])
def test_wide_accesses_keep_their_elements_in_order(gpu, width):
    x = np.arange(128 * width, dtype=np.float32)
    found = run_on(gpu, exchange(Type.F32, width, 16384), np.zeros_like(x), x)
    np.testing.assert_array_equal(found, x.reshape(128, width)[np.arange(128) ^ 5].ravel())
