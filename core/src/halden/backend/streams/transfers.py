"""Fills, updates, copies and tables of addresses, as kernels.

The drivers' own calls have gaps: no 8-byte or unaligned fill, and a copy from pageable memory or
between two host blocks makes the caller wait for the stream. A kernel has none of them, and in
a graph it can read its addresses from the table, so that rebinding changes no node.
"""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Callable

from halden.backend.streams.vendor import KernelCall, Vendor
from halden.compiler import cache

#: The most bytes that one launch carries. A launch costs more the longer its parameters are, so
#: there is a short kernel too.
_SHORT_UPDATE, _LONG_UPDATE = 64, 2048
#: A shorter copy is quicker as a kernel than handed to a copy engine and back.
COPY_ENGINE_BYTES = 1 << 18
_GROUP_ITEMS = 256
_MOST_GROUPS = 1 << 18

SOURCE = """
// Marks a parameter to be indexed where it is, for compilers that would copy it to the stack.
#ifndef IN_PLACE
#define IN_PLACE
#endif

namespace transfers {

typedef unsigned char Byte;
typedef unsigned long long Word;
struct alignas(16) Pair { Word low, high; };

// If `indirect` is set, an address is that of a table word, which holds the real one.
struct Fill { Word indirect, dst, nbytes, pattern; };
struct Copy { Word indirect, dst, src, nbytes; };
struct Ramp { Word dst, first, step, count; };
template <int N> struct Update { Word indirect, dst, offset, nbytes, data[N / 8]; };

static __device__ Word item() { return (Word)blockIdx.x * blockDim.x + threadIdx.x; }
static __device__ Word items() { return (Word)gridDim.x * blockDim.x; }

static __device__ Word resolve(Word indirect, Word address) {
    return indirect ? *(const Word*)address : address;
}

// Splits a range into `head` bytes, `count` aligned units, and the bytes from `tail` on.
template <typename Unit> struct Split {
    Word head, count, tail;
    __device__ Split(Word dst, Word nbytes) {
        head = (0 - dst) % sizeof(Unit);
        if (head > nbytes) head = nbytes;
        count = (nbytes - head) / sizeof(Unit);
        tail = head + count * sizeof(Unit);
    }
};

template <typename Unit> static __device__ void copy(Word dst, Word src, Word nbytes) {
    const Split<Unit> split(dst, nbytes);
    const Word first = item(), last = split.tail + first;
    if (first < split.head) ((Byte*)dst)[first] = ((const Byte*)src)[first];
    if (last < nbytes) ((Byte*)dst)[last] = ((const Byte*)src)[last];
    for (Word i = first; i < split.count; i += items())
        ((Unit*)(dst + split.head))[i] = ((const Unit*)(src + split.head))[i];
}

// Each item writes eight bytes of an update.
static __device__ void put(Word dst, Word nbytes, Word data) {
    if (nbytes >= 8 && dst % 8 == 0) *(Word*)dst = data;
    else for (Word i = 0; i < 8 && i < nbytes; ++i) ((Byte*)dst)[i] = (Byte)(data >> 8 * i);
}

}  // namespace transfers

extern "C" __global__ void halden_fill(const transfers::Fill p) {
    using namespace transfers;
    const Word dst = resolve(p.indirect, p.dst);
    const Split<Pair> split(dst, p.nbytes);
    const Word first = item(), last = split.tail + first;
    if (first < split.head) ((Byte*)dst)[first] = (Byte)(p.pattern >> first % 8 * 8);
    if (last < p.nbytes) ((Byte*)dst)[last] = (Byte)(p.pattern >> last % 8 * 8);
    const Word shift = split.head % 8 * 8;
    const Word word = shift ? p.pattern >> shift | p.pattern << (64 - shift) : p.pattern;
    for (Word i = first; i < split.count; i += items())
        ((Pair*)(dst + split.head))[i] = Pair{word, word};
}

extern "C" __global__ void halden_copy(const transfers::Copy p) {
    using namespace transfers;
    const Word dst = resolve(p.indirect, p.dst), src = resolve(p.indirect, p.src);
    if ((dst - src) % sizeof(Pair) == 0) copy<Pair>(dst, src, p.nbytes);
    else if ((dst - src) % sizeof(unsigned) == 0) copy<unsigned>(dst, src, p.nbytes);
    else copy<Byte>(dst, src, p.nbytes);
}

extern "C" __global__ void halden_ramp(const transfers::Ramp p) {
    using namespace transfers;
    for (Word i = item(); i < p.count; i += items()) ((Word*)p.dst)[i] = p.first + i * p.step;
}
""" + "".join(
    f"""
extern "C" __global__ void halden_update_{size}(const IN_PLACE transfers::Update<{size}> p) {{
    using namespace transfers;
    const Word start = 8 * item();
    if (start < p.nbytes)
        put(resolve(p.indirect, p.dst) + p.offset + start, p.nbytes - start, p.data[item()]);
}}
"""
    for size in (_SHORT_UPDATE, _LONG_UPDATE)
)

_FOUR_WORDS = struct.Struct("=4Q")
#: The last field takes the first eight bytes of a repeated pattern.
_FILL = struct.Struct("=3Q8s")


def _image(vendor: Vendor) -> bytes:
    key = hashlib.sha256(f"{vendor.toolchain()}\n{SOURCE}".encode()).hexdigest()
    image = cache.fetch(key)
    if image is None:
        image = vendor.compile(SOURCE)
        cache.store(key, image)
    return image


class _Kernel:
    """One of the kernels, with the buffer that its repeated launches take their parameters from."""

    def __init__(self, vendor: Vendor, module: int, name: str, nbytes: int, items: int) -> None:
        self._vendor = vendor
        self._function = vendor.get_function(module, name)
        self._block = items, 1, 1
        self._parameters = ctypes.create_string_buffer(nbytes)
        self._aim = vendor.fast_launcher(self._function, self._parameters, 0)
        self._aimed: tuple[int, int] | None = None
        self._fire: Callable[[], int]

    def call(self, parameters: bytes, groups: int) -> KernelCall:
        return KernelCall(self._function, (groups, 1, 1), self._block, parameters)

    def launch(self, parameters: bytes, groups: int, stream: int) -> None:
        if self._aimed != (stream, groups):
            # Cleared first and set last, so that an interrupt leaves nothing half aimed.
            self._aimed = None
            self._fire = self._aim(stream, (groups, 1, 1), self._block)
            self._aimed = stream, groups
        self._parameters.raw = parameters
        if self._fire():
            self._vendor.launch(self.call(parameters, groups), stream)


def _groups(nbytes: int) -> int:
    return min(-(-nbytes // (16 * _GROUP_ITEMS)), _MOST_GROUPS)


class Transfers:
    """One device's copy of the kernels, to launch at once or to put in a graph.

    With `indirect`, addresses are those of table words.
    """

    def __init__(self, vendor: Vendor) -> None:
        module, header = vendor.load_module(_image(vendor)), _FOUR_WORDS.size
        self._fill = _Kernel(vendor, module, "halden_fill", header, _GROUP_ITEMS)
        self._copy = _Kernel(vendor, module, "halden_copy", header, _GROUP_ITEMS)
        self._ramp = _Kernel(vendor, module, "halden_ramp", header, _GROUP_ITEMS)
        self._updates = {
            size: _Kernel(vendor, module, f"halden_update_{size}", header + size, size // 8)
            for size in (_SHORT_UPDATE, _LONG_UPDATE)
        }

    def fill(self, dst: int, nbytes: int, pattern: bytes, indirect: bool = False) -> KernelCall:
        return self._fill.call(_FILL.pack(indirect, dst, nbytes, pattern * 8), _groups(nbytes))

    def launch_fill(self, dst: int, nbytes: int, pattern: bytes, stream: int) -> None:
        self._fill.launch(_FILL.pack(0, dst, nbytes, pattern * 8), _groups(nbytes), stream)

    def copy(self, dst: int, src: int, nbytes: int, indirect: bool = False) -> KernelCall:
        return self._copy.call(_FOUR_WORDS.pack(indirect, dst, src, nbytes), _groups(nbytes))

    def launch_copy(self, dst: int, src: int, nbytes: int, stream: int) -> None:
        self._copy.launch(_FOUR_WORDS.pack(0, dst, src, nbytes), _groups(nbytes), stream)

    def launch_ramp(self, dst: int, first: int, step: int, count: int, stream: int) -> None:
        """Writes `count` evenly spaced 64-bit words."""
        self._ramp.launch(_FOUR_WORDS.pack(dst, first, step, count), _groups(16 * count), stream)

    def update(self, dst: int, data: bytes, indirect: bool = False) -> list[KernelCall]:
        """Independent launches that carry `data` in their parameters."""
        return [kernel.call(piece, 1) for kernel, piece in self._pieces(dst, data, indirect)]

    def launch_update(self, dst: int, data: bytes, stream: int) -> None:
        for kernel, piece in self._pieces(dst, data, False):
            kernel.launch(piece, 1, stream)

    def _pieces(self, dst: int, data: bytes, indirect: bool) -> list[tuple[_Kernel, bytes]]:
        pieces = []
        for offset in range(0, len(data), _LONG_UPDATE):
            piece = data[offset : offset + _LONG_UPDATE]
            size = _SHORT_UPDATE if len(piece) <= _SHORT_UPDATE else _LONG_UPDATE
            header = _FOUR_WORDS.pack(indirect, dst, offset, len(piece))
            pieces.append((self._updates[size], header + piece.ljust(size, b"\0")))
        return pieces
