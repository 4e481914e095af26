"""Fills, updates and copies as kernels.

The drivers' own calls have gaps: no 8-byte or unaligned fill, and a copy from pageable memory or
between two host blocks makes the caller wait for the stream. A kernel has none of them, and in
a graph it can read its addresses from the table, so that rebinding changes no node.
"""

from __future__ import annotations

import hashlib
import struct

from halden.backend.streams.vendor import KernelCall, Vendor
from halden.compiler import cache
from halden.records import Triple

#: The most bytes that one launch carries. A launch costs more the longer its parameters are, so
#: there is a short kernel too.
_SHORT_UPDATE, _LONG_UPDATE = 64, 2048
_GROUP_ITEMS = 256
_GROUP = (_GROUP_ITEMS, 1, 1)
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
_FILL = struct.Struct("=3Q8s")


def _grid(nbytes: int) -> Triple:
    return min(-(-nbytes // (16 * _GROUP_ITEMS)), _MOST_GROUPS), 1, 1


def _image(vendor: Vendor) -> bytes:
    key = hashlib.sha256(f"{vendor.toolchain()}\n{SOURCE}".encode()).hexdigest()
    image = cache.fetch(key)
    if image is None:
        image = vendor.compile(SOURCE)
        cache.store(key, image)
    return image


class Transfers:
    """One device's copy of the kernels. With `indirect`, addresses are those of table words."""

    def __init__(self, vendor: Vendor) -> None:
        module = vendor.load_module(_image(vendor))
        self._fill = vendor.get_function(module, "halden_fill")
        self._copy = vendor.get_function(module, "halden_copy")
        self._updates = {
            size: vendor.get_function(module, f"halden_update_{size}")
            for size in (_SHORT_UPDATE, _LONG_UPDATE)
        }

    def fill(self, dst: int, nbytes: int, pattern: bytes, indirect: bool = False) -> KernelCall:
        parameters = _FILL.pack(indirect, dst, nbytes, pattern * (8 // len(pattern)))
        return KernelCall(self._fill, _grid(nbytes), _GROUP, parameters)

    def copy(self, dst: int, src: int, nbytes: int, indirect: bool = False) -> KernelCall:
        parameters = _FOUR_WORDS.pack(indirect, dst, src, nbytes)
        return KernelCall(self._copy, _grid(nbytes), _GROUP, parameters)

    def update(self, dst: int, data: bytes, indirect: bool = False) -> list[KernelCall]:
        """Independent launches that carry `data` in their parameters."""
        calls = []
        for offset in range(0, len(data), _LONG_UPDATE):
            piece = data[offset : offset + _LONG_UPDATE]
            size = _SHORT_UPDATE if len(piece) <= _SHORT_UPDATE else _LONG_UPDATE
            header = _FOUR_WORDS.pack(indirect, dst, offset, len(piece))
            parameters = header + piece.ljust(size, b"\0")
            calls.append(KernelCall(self._updates[size], (1, 1, 1), (size // 8, 1, 1), parameters))
        return calls
