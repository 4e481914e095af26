"""Every verb against NumPy, for the ranks that this process holds: all of them, or one."""

import itertools

import ml_dtypes
import numpy as np

import halden as hal

PATIENCE = 30
REDUCERS = {"sum": np.sum, "product": np.prod, "min": np.min, "max": np.max, "average": np.mean}
DTYPES = [
    "float32", "float64", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32",
    "int64", "uint64", "bool", "complex64", "bfloat16",
]  # fmt: skip
MOVED_DTYPES = ["datetime64[s]", [("id", "u1"), ("mass", "f4")]]
MOVES = ["all_gather", "all_to_all", "broadcast", "send", "send_receive"]
REDUCTIONS = ["all_reduce", "reduce_scatter", "reduce"]


def operations(dtype):
    kind = np.dtype(dtype).kind
    lacking = {"f": (), "V": (), "c": ("min", "max")}.get(kind, ("average",))
    return [op for op in REDUCERS if op not in lacking]


def inputs(size, count, dtype):
    """The same in every process. Sums are exact in every type, and 8-bit products wrap."""
    rng = np.random.default_rng([size, count])
    values = rng.integers(-6, 7, (size, count))
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, (size, count))
    return values.astype(dtype)


def expected(verb, op, data, rank, root):
    """What a rank's destination must hold, or None if it must be left alone."""
    size = len(data)
    if verb in REDUCTIONS:
        keywords = {"dtype": data.dtype} if op in ("sum", "product") else {}
        if data.dtype == "bfloat16":  # NumPy would round after each step.
            data, keywords = data.astype("float32"), {}
        total = REDUCERS[op](data, axis=0, **keywords)
        if verb == "reduce_scatter":
            return np.split(total, size)[rank]
        return total if verb == "all_reduce" or rank == root else None
    if verb == "all_to_all":
        return np.concatenate([np.split(row, size)[rank] for row in data])
    if verb == "send":
        return data[rank - 1] if rank else None
    return {"all_gather": data.ravel(), "broadcast": data[root], "send_receive": data[rank - 1]}[
        verb
    ]


def call(channel, verb, dst, src, op, root, queue=None):
    rank, size = channel.rank, channel.size
    if verb == "send":
        if rank + 1 < size:
            channel.send(src, rank + 1, queue=queue)
        if rank:
            channel.receive(dst, rank - 1, queue=queue)
    elif verb == "send_receive":
        channel.send_receive(dst, src, source=(rank - 1) % size, to=(rank + 1) % size, queue=queue)
    else:
        options = {"op": op} if verb in REDUCTIONS else {}
        options |= {"root": root} if verb in ("reduce", "broadcast") else {}
        getattr(channel, verb)(dst, src, queue=queue, **options)


def place(values, device, step):
    """The values on a device, every `step` elements, and the array around them."""
    spread = np.ones(values.size * abs(step), values.dtype)
    spread[::step] = values
    whole = hal.array(spread, device=device)
    return whole[::step], whole


def check(channels, verb, op=None, dtype="float32", count=5, step=1, recorded=False):
    size = channels[0].size
    root = size // 2
    data = inputs(size, count * (size if verb in ("reduce_scatter", "all_to_all") else 1), dtype)
    blank = np.ones(count * (size if verb in ("all_gather", "all_to_all") else 1), dtype)
    results = []
    for channel in channels:
        src, _ = place(data[channel.rank], channel.device, step)
        dst, whole = place(blank, channel.device, step)
        if recorded:
            commands = channel.device.command_buffer()
            slots = commands.slot(like=dst), commands.slot(like=src)
            call(channel, verb, *slots, op, root, commands)
            channel.queue.submit(commands.finish(), bindings=[dst, src])
        else:
            call(channel, verb, dst, src, op, root)
        results.append((channel, whole, src))
    for channel, whole, src in results:
        wanted = np.ones(whole.size, dtype)
        values = expected(verb, op, data, channel.rank, root)
        wanted[::step] = blank if values is None else values
        where = f"{verb} {op} {dtype} x {count}, rank {channel.rank} of {size}"
        tolerance = 4 * float(ml_dtypes.finfo(dtype).eps) if op == "average" else 0
        compare = np.testing.assert_allclose if tolerance else np.testing.assert_array_equal
        options = {"rtol": tolerance, "atol": 6 * tolerance} if tolerance else {}
        found = whole.numpy(timeout=PATIENCE)
        if dtype == "bfloat16":  # NumPy's comparisons do not know it.
            found, wanted = found.astype("float32"), wanted.astype("float32")
        compare(found, wanted, err_msg=where, **options)
        np.testing.assert_array_equal(src.numpy(timeout=PATIENCE), data[channel.rank], where)
        channel.queue.synchronize(PATIENCE)


def check_verbs(channels, **options):
    for verb in MOVES:
        check(channels, verb, **options)
    for verb in REDUCTIONS:
        check(channels, verb, "sum", **options)


def check_reductions(channels):
    for verb, op in itertools.product(REDUCTIONS, REDUCERS):
        check(channels, verb, op)


def check_types(channels):
    for dtype in MOVED_DTYPES:
        check(channels, "all_to_all", dtype=dtype)
    for dtype in DTYPES:
        check(channels, "all_to_all", dtype=dtype)
        for op in operations(dtype):
            check(channels, "all_reduce", op, dtype)


def check_overlaps(channels):
    """In place, and with a destination that is shifted against its source."""
    size = channels[0].size
    data = inputs(size, 4 * size + 1, "int32")
    for verb, shift in itertools.product(["all_reduce", "all_to_all", "send_receive"], [0, 1]):
        arrays = [hal.array(data[channel.rank], device=channel.device) for channel in channels]
        for channel, x in zip(channels, arrays, strict=True):
            call(channel, verb, x[shift : 4 * size + shift], x[:-1], "sum", 0)
        for channel, x in zip(channels, arrays, strict=True):
            wanted = expected(verb, "sum", data[:, :-1], channel.rank, 0)
            np.testing.assert_array_equal(x.numpy(timeout=PATIENCE)[shift:][: 4 * size], wanted)


def check_everything(channels):
    check_verbs(channels)
    check_verbs(channels, count=0)
    check_verbs(channels, count=1, recorded=True)
    check_verbs(channels, step=-2, recorded=True)
    check_reductions(channels)
    check_overlaps(channels)
