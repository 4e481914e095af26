"""What is read from PTX, cubins and fatbins before the driver sees them."""

import random
import struct
import sys

import pytest

from halden.backend import InvalidExecutableError, UnsupportedError
from halden_cuda import binaries
from halden_cuda.binaries import Hint
from halden_cuda.target import Target

HOPPER = Target(90)
SOURCE = """
__device__ float table[100000];
__constant__ int weights[4] = {1, 2, 3, 4};
extern "C" __global__ void __launch_bounds__(128) bounded(float* y, int n) {
    __shared__ float tile[9000];
    tile[threadIdx.x] = table[n] + weights[n & 3];
    __syncthreads();
    y[threadIdx.x] = tile[n];
}
extern "C" __global__ void open(float* y) { y[0] = 1; }
"""
HINTS = {"bounded": Hint((128, 1, 1)), "open": Hint()}
PTX_HEAD = b".version 8.0\n.target sm_80\n.address_size 64\n"


@pytest.fixture(scope="module")
def images(compiler, make_fatbin):
    cubin = compiler.compile(SOURCE, HOPPER)
    ptx = compiler.compile(SOURCE, Target(80, ptx=True))
    return {"cubin": cubin, "ptx": ptx, "fatbin": make_fatbin((90, cubin), (80, ptx))}


@pytest.mark.parametrize("kind", ["cubin", "ptx", "fatbin"])
def test_group_sizes_are_read_from_each_format(images, kind):
    assert binaries.inspect(images[kind], HOPPER) == HINTS


@pytest.mark.parametrize("options", [(), ("-lineinfo",), ("-G",)])
def test_cubins_of_the_oldest_and_newest_gpus_are_accepted(compiler, options):
    for architecture in (min(compiler.architectures), max(compiler.architectures)):
        target = Target(architecture)
        hints = binaries.inspect(compiler.compile(SOURCE, target, options), target)
        assert hints["bounded"] == HINTS["bounded"]


@pytest.mark.parametrize("n", [16384, "?"])
def test_iree_kernels_give_their_group_size_and_alignment(iree_ptx, n):
    (hint,) = binaries.inspect(iree_ptx(n), HOPPER).values()
    assert hint == Hint((32, 1, 1), exact=False, alignment=16)


def test_ptx_directives_are_read_and_comments_are_not():
    text = PTX_HEAD + (
        b'.file 1 "a{b.cu" /* .entry hidden() { */\n'
        b".entry first(.param .u64 .ptr.global.align 8 p) // .maxntid 7\n"
        b".reqntid 0x10, 010 { ret; }"
        b".entry second { ret; }"
    )
    assert binaries.inspect(b"// note\n" + text, HOPPER) == {
        "first": Hint((16, 8, 1), exact=True, alignment=8),
        "second": Hint(),
    }


@pytest.mark.parametrize(
    ("kind", "gpu"), [("cubin", 80), ("cubin", 100), ("ptx", 75), ("fatbin", 75)]
)
def test_another_architecture_is_refused_with_both_names(images, kind, gpu):
    with pytest.raises(InvalidExecutableError, match=rf"built for .*_[89]0.* device is sm_{gpu}"):
        binaries.inspect(images[kind], Target(gpu))


@pytest.mark.parametrize("data", [b"", b"\x03\x02\x23\x07" * 8, b"int main() {}", b"/*" * 100_000])
def test_other_formats_are_refused(data):
    with pytest.raises(InvalidExecutableError, match="not PTX, a cubin or a fatbin"):
        binaries.inspect(data, HOPPER)


@pytest.mark.skipif(sys.platform != "linux", reason="programs are not ELF files here")
def test_a_host_program_is_refused():
    with open(sys.executable, "rb") as program:  # noqa: PTH123
        start = program.read(4096)
    with pytest.raises(InvalidExecutableError, match="not a 64-bit cubin"):
        binaries.inspect(start, HOPPER)


def test_oversized_input_is_refused(monkeypatch, images):
    monkeypatch.setattr(binaries, "MAX_BYTES", 100)
    with pytest.raises(InvalidExecutableError, match="the limit is 100"):
        binaries.inspect(images["cubin"], HOPPER)


@pytest.mark.parametrize("kind", ["cubin", "fatbin"])
def test_every_truncation_is_refused(images, kind):
    for length in range(0, len(images[kind]), 3):
        with pytest.raises(InvalidExecutableError):
            binaries.inspect(images[kind][:length], HOPPER)


def test_ptx_cut_within_a_kernel_is_refused(images):
    text = images["ptx"]
    for length in range(text.index(b".entry") + 9, text.index(b"ret;"), 5):
        with pytest.raises(InvalidExecutableError):
            binaries.inspect(text[:length], HOPPER)


def test_no_section_may_point_outside_the_file(images):
    cubin = images["cubin"]
    (table,), (count,) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<H", cubin, 60)
    stored = [
        header
        for header in range(table, table + 64 * count, 64)
        if struct.unpack_from("<I", cubin, header + 4)[0] not in (0, 8)
    ]
    assert len(stored) > 10
    for header in stored:
        for field in (0, 24, 32, 40):  # name, offset, size, link
            changed = bytearray(cubin)
            struct.pack_into("<I", changed, header + field, 0x7FFFFFF0)
            with pytest.raises(InvalidExecutableError, match="corrupt"):
                binaries.inspect(bytes(changed), HOPPER)


@pytest.mark.parametrize("kind", ["cubin", "ptx", "fatbin"])
def test_random_damage_raises_nothing_else(images, kind):
    chance, refused = random.Random(kind), 0
    for _ in range(1500):
        data = bytearray(images[kind])
        for _ in range(chance.randint(1, 8)):
            start = chance.randrange(len(data))
            piece = chance.choice([b"\0", b"\xff" * 8, b"{", chance.randbytes(2)])
            data[start : start + len(piece)] = piece
        try:
            binaries.inspect(bytes(data), HOPPER)
        except InvalidExecutableError:
            refused += 1
    assert 100 < refused < 1500


@pytest.mark.parametrize("piece", [b".entry a ", b"/* ", b'"', b".maxntid ", b".ptr ", b" "])
def test_repetitive_ptx_is_read_in_linear_time(piece):
    with pytest.raises(InvalidExecutableError, match="no body"):
        binaries.inspect(PTX_HEAD + b".entry k " + piece * 300_000, HOPPER)


def test_machine_code_is_preferred_to_ptx_and_newer_to_older():
    names = ["sm_75", "sm_89", "compute_89", "compute_75", "compute_86", "sm_80", "sm_86"]
    scores = [Target.parse(name).fitness(Target(86)) for name in names]
    assert scores[:3] == [0, 0, 0]
    assert 0 < scores[3] < scores[4] < scores[5] < scores[6]


@pytest.mark.parametrize("name", ["", "gfx90a", "sm_", "sm_9", "sm_90 -G", "sm_90\n"])
def test_other_target_names_are_refused(name):
    with pytest.raises(UnsupportedError, match="not a CUDA target"):
        Target.parse(name)
