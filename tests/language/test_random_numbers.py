"""`hal.Random` on the host. The conformance suite compares kernels with that."""

import math
import random

import ml_dtypes
import numpy as np
import pytest

import halden as hal

pytestmark = pytest.mark.filterwarnings("error")

#: The lines "philox4x32 10" of tests/kat_vectors in Random123, by D. E. Shaw Research: the counter,
#: the key, and the block.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def two_words(rng):
    return rng.integers(-(2**63), 2**63) + 2**63


class Documented:
    """docs/random.md in Python's ints, over the words of another generator."""

    def __init__(self, seed, stream):
        self.source, self.words, self.spares = hal.Random(seed, stream), [], {}

    def take(self, count):
        if len(self.words) < count:
            pairs = two_words(self.source), two_words(self.source)
            self.words = [word for pair in pairs for word in (pair % 2**32, pair >> 32)]
        return sum(self.words.pop(0) << 32 * n for n in range(count))

    def random(self, dtype):
        p = ml_dtypes.finfo(dtype).nmant + 1
        return (self.take(2) >> 11 if p == 53 else self.take(1) >> 32 - p) / 2**p

    def integers(self, low, high):
        n = high - low
        while (product := self.take(2) * n) % 2**64 < 2**64 % n:
            pass
        return low + (product >> 64)

    def standard_normal(self, dtype):
        bits = 64 if dtype is np.float64 else 32
        if bits in self.spares:
            return self.spares.pop(bits)
        y, x = divmod(self.take(bits // 16), 2**bits)
        r = math.sqrt(-2 * math.log((x + 0.5) / 2**bits))
        t = math.pi * y / 2 ** (bits - 1)
        self.spares[bits] = r * math.sin(t)
        return r * math.cos(t)


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_the_blocks_are_those_that_random123_publishes(line):
    words = [int(word, 16) for word in line.split()]
    position, stream, seed, *block = [words[n] | words[n + 1] << 32 for n in range(0, 10, 2)]
    rng = hal.Random(seed, np.uint64(stream))
    if position:  # No test has the time to draw its way there.
        rng._position = np.uint64(position)
    assert [two_words(rng), two_words(rng)] == block


def test_any_mixture_of_calls_gives_the_documented_numbers():
    choose = random.Random(0)
    rng, model = hal.Random(2**64 - 3, 5), Documented(2**64 - 3, 5)
    spans = [1, 2, 6, 2**32, 2**32 + 1, 2**63 + 1, 3 * 2**62, 2**64 - 1, 2**64]
    for _ in range(400):
        dtype = choose.choice([np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
        method = choose.choice(["random", "standard_normal", "integers"])
        if method == "integers":
            span = choose.choice(spans)
            low = choose.choice([-(2**63), 2**63 - span, -(span // 2)])
            value = rng.integers(low, low + span)
            assert (type(value), value) == (int, model.integers(low, low + span))
            continue
        value, wanted = getattr(rng, method)(dtype), getattr(model, method)(dtype)
        error = 0 if method == "random" else 30 * float(ml_dtypes.finfo(dtype).eps)
        assert type(value) is dtype
        assert abs(float(value) - wanted) <= error


@pytest.mark.parametrize("word", [0, 2**31, 2**32 - 1])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_extreme_words_give_numbers_in_range(word, dtype):
    def rigged():
        rng = hal.Random(0)
        rng._words, rng._unused = (np.uint32(word),) * 4, 4
        return rng

    assert 0 <= rigged().random(dtype) < 1
    rng = rigged()
    radius = math.hypot(rng.standard_normal(dtype), rng.standard_normal(dtype))
    assert radius < (9.5 if dtype is np.float64 else 6.8)


def test_bounds_may_be_numpy_integers_of_any_type():
    for low, high in [(np.int8(-128), np.int8(127)), (np.int64(-5), np.uint64(2**63)), (0, True)]:
        assert hal.Random(1).integers(low, high) == hal.Random(1).integers(int(low), int(high))
    assert hal.Random(np.int8(1)).integers(np.uint8(200)) == hal.Random(1).integers(0, 200)


@pytest.mark.parametrize(
    ("attempt", "error", "text"),
    [
        (lambda: hal.Random(-1), ValueError, "seed is -1"),
        (lambda: hal.Random(0, np.int32(-2)), ValueError, "stream is -2"),
        (lambda: hal.Random(2**64), ValueError, "2..64 - 1"),
        (lambda: hal.Random(1.0), TypeError, "must be an integer"),
        (lambda: hal.Random(0).integers(0), ValueError, "empty"),
        (lambda: hal.Random(0).integers(3, 2), ValueError, "empty"),
        (lambda: hal.Random(0).integers(2**63 + 1), ValueError, "int64"),
        (lambda: hal.Random(0).integers(2.5), TypeError, "must be integers"),
        (lambda: hal.Random(0).random(np.int32), TypeError, "float type"),
    ],
)
def test_refusals(attempt, error, text):
    with pytest.raises(error, match=text):
        attempt()


@hal.kernel
def sample(uniform, normal, dice, short):
    i = hal.global_id(0)
    rng = hal.Random(1, i)
    for k in range(uniform.shape[1]):
        uniform[i, k] = rng.random(np.float32)
        normal[i, k] = rng.standard_normal(np.float32)
        dice[i, k] = rng.integers(-(2**63), 2**62)
        short[i, k] = rng.random(short.dtype)


def test_the_numbers_of_many_streams_have_their_distributions():
    with hal.use("cpu"):
        arrays = [hal.empty((512, 512), each) for each in ("f4", "f4", "i8", "bfloat16")]
        sample(*arrays, over=512)
        uniform, normal, dice, short = (array.numpy() for array in arrays)
    levels = np.vectorize(math.erf)(normal / math.sqrt(2)) / 2 + 0.5
    pairs = (np.floor(uniform[:-1] * 16) + uniform[1:]) / 16
    steps = (np.floor(levels[:, :-1] * 16) + levels[:, 1:]) / 16
    # Without rejection, a third of the residues would have half of the draws.
    residues = (dice % 3 + uniform) / 3
    for values in (uniform, levels, pairs, steps, residues, dice / (3 * 2.0**62) + 2 / 3, short):
        counts = np.histogram(values.astype("f8"), 256, (0, 1))[0]
        # Chi-squared with 255 degrees of freedom is within these bounds 99.99% of the time.
        assert 175 < ((counts - counts.mean()) ** 2).sum() / counts.mean() < 355


def test_a_kernel_raises_for_an_empty_range_or_a_negative_seed():
    @hal.kernel
    def roll(out, seed, sides):
        out[0] = hal.Random(seed).integers(sides)

    with hal.use("mock"):
        for seed, sides, text in [(-1, 6, "'seed' is -1"), (1, 0, "is empty")]:
            # An argument that every item makes unsigned is refused by the call itself.
            with pytest.raises(OverflowError if seed < 0 else ValueError, match=text):
                roll(np.zeros(1, "int64"), seed, sides, over=1)
