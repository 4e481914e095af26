"""The code of the worker pool. Python never runs it: `translator` turns it into machine code.

Each stream has a *leader* thread that runs its commands in order. A leader offers a large command
as a *job* to the pool's *helpers*, and works on it too. So a stream always makes progress, whatever
the others are doing, and waiting for another stream is only a command that sleeps.
"""

from halden_cpu.native import layout as at
from halden_cpu.native.primitives import (
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    libc,
    pause,
    stack,
    uint16,
    uint32,
    word,
)

# Counters


def _now(clock: int) -> int:
    time = stack(16)
    libc.clock_gettime(clock, time)
    return word[time] * 1_000_000_000 + word[time + 8]


def _advance(counter: int) -> None:
    # A sleeper writes WANTED and then reads VALUE; this does the reverse. One of the two sees the
    # other's write, so no wake-up is lost.
    value = atomic_add(counter + at.VALUE, 1) + 1
    if value >= atomic_load(counter + at.WANTED):
        libc.pthread_mutex_lock(counter + at.MUTEX)
        atomic_store(counter + at.WANTED, at.FOREVER)
        libc.pthread_mutex_unlock(counter + at.MUTEX)
        libc.pthread_cond_broadcast(counter + at.CONDITION)


def _spin(counter: int, target: int, give_up: int) -> int:
    """Watches the counter for a short while, or until the word at `give_up` is set."""
    start = _now(word[counter + at.CLOCK])
    while True:
        for _ in range(32):
            if atomic_load(counter + at.VALUE) >= target:
                return 1
            pause()
        if give_up and atomic_load(give_up):
            return 0
        if _now(word[counter + at.CLOCK]) - start > at.SPIN_NANOSECONDS:
            return 0
        # The thread that this one waits for may need this core.
        libc.sched_yield()


def _sleep(counter: int, target: int, deadline: int) -> int:
    time = stack(16)
    word[time] = deadline // 1_000_000_000
    word[time + 8] = deadline % 1_000_000_000
    libc.pthread_mutex_lock(counter + at.MUTEX)
    while True:
        atomic_store(counter + at.WANTED, min(target, atomic_load(counter + at.WANTED)))
        if atomic_load(counter + at.VALUE) >= target:
            break
        if deadline == at.FOREVER:
            libc.pthread_cond_wait(counter + at.CONDITION, counter + at.MUTEX)
        elif _now(word[counter + at.CLOCK]) < deadline:
            libc.pthread_cond_timedwait(counter + at.CONDITION, counter + at.MUTEX, time)
        else:
            break
    libc.pthread_mutex_unlock(counter + at.MUTEX)
    return atomic_load(counter + at.VALUE) >= target


def _await(counter: int, target: int) -> None:
    if atomic_load(counter + at.VALUE) < target and not _spin(counter, target, 0):
        _sleep(counter, target, at.FOREVER)


# Jobs


def _work(stream: int, thread: int) -> None:
    """Runs chunks until none is left: first its own share, whose data may still be in its cache."""
    threads = word[word[stream + at.POOL] + at.THREADS]
    units = word[stream + at.JOB_UNITS]
    chunk = word[stream + at.JOB_CHUNK]
    for turn in range(threads):
        share = (thread + turn) % threads
        cursor = stream + at.CURSORS + share * at.LINE
        last = word[stream + at.JOB_CHUNKS] * (share + 1) // threads
        while atomic_load(cursor) < last:
            number = atomic_add(cursor, 1)
            if number < last:
                begin = number * chunk
                end = begin + min(chunk, units - begin)
                words = word[stream + at.JOB_WORDS]
                call(word[stream + at.JOB_FUNCTION], words, begin, end, word[stream + at.JOB_EXTRA])


def _share(stream: int, program: int, words: int, extra: int, units: int) -> None:
    pool = word[stream + at.POOL]
    threads = word[pool + at.THREADS]
    grain = word[program + at.GRAIN]
    # Several chunks a thread even out items of unequal cost, and threads that start late.
    least = min(word[program + at.LEAST_GRAINS], units // grain // threads + 1)
    chunk = max(units // grain // (16 * threads), least) * grain
    chunks = (units - 1) // chunk + 1
    word[stream + at.JOB_FUNCTION] = word[program + at.FUNCTION]
    word[stream + at.JOB_WORDS] = words
    word[stream + at.JOB_EXTRA] = extra
    word[stream + at.JOB_UNITS] = units
    word[stream + at.JOB_CHUNK] = chunk
    word[stream + at.JOB_CHUNKS] = chunks
    for share in range(threads):
        word[stream + at.CURSORS + share * at.LINE] = chunks * share // threads
    atomic_store(stream + at.JOB_OPEN, 1)
    _advance(pool + at.OFFERS)
    _work(stream, 0)
    atomic_store(stream + at.JOB_OPEN, 0)
    # A helper arrives before it looks at JOB_OPEN. So once all who arrived have left, every
    # chunk is finished and nobody else will start on this job.
    while True:
        departures = atomic_load(stream + at.DEPARTURES + at.VALUE)
        if departures == atomic_load(stream + at.ARRIVALS):
            return
        _await(stream + at.DEPARTURES, departures + 1)


def help_streams(helper: int) -> None:
    """The life of a helper thread."""
    pool = word[helper + at.HELPER_POOL]
    while True:
        offers = atomic_load(pool + at.OFFERS + at.VALUE)
        stream = atomic_load(pool + at.FIRST_STREAM)
        while stream:
            if atomic_load(stream + at.JOB_OPEN):
                atomic_add(stream + at.ARRIVALS, 1)
                if atomic_load(stream + at.JOB_OPEN):
                    _work(stream, word[helper + at.HELPER_NUMBER])
                _advance(stream + at.DEPARTURES)
            stream = word[stream + at.NEXT_STREAM]
        _await(pool + at.OFFERS, offers + 1)


# Commands


def _grid(words: int, extra: int) -> int:
    if word[extra + at.DISPATCH_INDIRECT]:
        return word[words + at.WORD * word[extra + at.DISPATCH_BINDINGS]]
    return extra + at.DISPATCH_GRID


def _fault(extra: int, status: int) -> None:
    cell = word[extra + at.DISPATCH_FAULT]
    if not atomic_load(cell):
        atomic_store(cell, status)


def _count_units(program: int, words: int, extra: int) -> int:
    if word[program + at.COUNTING] == at.BY_SHAPE:
        units = 1
        for axis in range(word[program + at.RANK]):
            units *= word[words + at.WORD * (axis + 1)]
        return units
    if word[program + at.COUNTING] == at.BY_EXTRA:
        return word[extra]
    grid = _grid(words, extra)
    if uint32[grid] > at.MAX_GRID_X or max(uint32[grid + 4], uint32[grid + 8]) > at.MAX_GRID_YZ:
        _fault(extra, at.GRID_FAULT)
        return 0
    return uint32[grid] * uint32[grid + 4] * uint32[grid + 8]


def _run(stream: int, program: int, words: int, extra: int) -> None:
    """Runs a whole command: with the helpers if it is large, and unless `stream` is zero."""
    units = _count_units(program, words, extra)
    large = stream and units // 2 >= word[program + at.GRAIN]
    if large and word[word[stream + at.POOL] + at.THREADS] > 1:
        _share(stream, program, words, extra, units)
    elif units:
        call(word[program + at.FUNCTION], words, 0, units, extra)


def lead_stream(stream: int) -> None:
    """The life of a leader thread."""
    node = word[stream + at.FIRST_NODE]
    completed = 0
    while True:
        completed += 1
        _await(stream + at.SUBMITTED, completed)
        finished = node
        node = word[finished + at.NEXT_NODE]
        program = word[node + at.PACKET_PROGRAM]
        words = node + at.PACKET_WORDS
        _run(stream, program, words, words + word[program + at.EXTRA_OFFSET])
        _advance(stream + at.COMPLETED)
        libc.free(finished)


# What Python calls


def add_stream(stream: int) -> None:
    pool = word[stream + at.POOL]
    word[stream + at.NEXT_STREAM] = word[pool + at.FIRST_STREAM]
    atomic_store(pool + at.FIRST_STREAM, stream)


def submit(packet: int) -> int:
    """Runs or queues a command, and gives 1 if memory ran out. Calls for a stream never overlap."""
    stream = word[packet + at.PACKET_STREAM]
    program = word[packet + at.PACKET_PROGRAM]
    idle = atomic_load(stream + at.COMPLETED + at.VALUE) == word[stream + at.SUBMITTED + at.VALUE]
    if idle and word[program + at.INLINE_UNITS]:
        words = packet + at.PACKET_WORDS
        extra = words + word[program + at.EXTRA_OFFSET]
        units = _count_units(program, words, extra)
        if units <= word[program + at.INLINE_UNITS]:
            call(word[program + at.FUNCTION], words, 0, units, extra)
            return 0
    node = libc.malloc(word[packet + at.PACKET_SIZE])
    if not node:
        return 1
    libc.memcpy(node, packet, word[packet + at.PACKET_SIZE])
    word[word[stream + at.LAST_NODE] + at.NEXT_NODE] = node
    word[stream + at.LAST_NODE] = node
    _advance(stream + at.SUBMITTED)
    return 0


def wait(request: int) -> int:
    """Waits for a stream to complete a number of commands, and says if it has.

    The request is the stream, that number, and the nanoseconds to sleep after spinning. With a
    negative time it only looks.
    """
    stream = word[request]
    counter = stream + at.COMPLETED
    target = word[request + 8]
    timeout = word[request + 16]
    if atomic_load(counter + at.VALUE) >= target:
        return 1
    if timeout < 0:
        return 0
    # A job has a thread for every core, so spinning beside it would only slow it down.
    if _spin(counter, target, stream + at.JOB_OPEN):
        return 1
    return timeout and _sleep(counter, target, _now(word[counter + at.CLOCK]) + timeout)


# The functions of the built-in programs. Each `extra` starts with the number of units.


def fill(words: int, begin: int, end: int, extra: int) -> None:
    """Units are bytes. `extra` has the pattern, repeated to a word. `begin` is a multiple of 8."""
    pattern = word[extra + 8]
    start = word[words] + begin
    if pattern == (pattern & 0xFF) * 0x0101010101010101:
        libc.memset(start, pattern & 0xFF, end - begin)
        return
    whole = (end - begin) // 8
    for index in range(whole):
        word[start + 8 * index] = pattern
    libc.memcpy(start + 8 * whole, extra + 8, (end - begin) % 8)


def copy(words: int, begin: int, end: int, extra: int) -> None:
    libc.memcpy(word[words] + begin, word[words + 8] + begin, end - begin)


def update(words: int, begin: int, end: int, extra: int) -> None:
    libc.memcpy(word[words] + begin, extra + 8 + begin, end - begin)


def follow(words: int, begin: int, end: int, extra: int) -> None:
    """Waits until another stream has completed a number of commands."""
    _await(word[words] + at.COMPLETED, word[words + 8])


def stamp(words: int, begin: int, end: int, extra: int) -> None:
    """Writes the time of a clock to a cell."""
    word[word[words]] = _now(word[words + 8])


def replay(table: int, begin: int, end: int, extra: int) -> None:
    """Units are steps. `extra` has the first, then the stream that may share them out, or zero."""
    for index in range(begin, end):
        step = word[extra + 8] + index * at.STEP_SIZE
        words = word[step + at.STEP_WORDS] + (table & word[step + at.STEP_TABLE_MASK])
        _run(word[extra + 16], word[step + at.STEP_PROGRAM], words, word[step + at.STEP_EXTRA])


def replay_table(words: int, begin: int, end: int, extra: int) -> None:
    """One unit: replays all the steps that the second word describes, over the first's table."""
    steps = word[words + 8]
    replay(word[words], 0, word[steps], steps)


def dispatch(words: int, begin: int, end: int, extra: int) -> None:
    """Units are the groups of a function with IREE's interface, x fastest."""
    grid = _grid(words, extra)
    width = uint32[grid]
    height = uint32[grid + 4]
    if not width or not height:
        return
    state = stack(at.STATE_SIZE)
    libc.memcpy(state, extra + at.DISPATCH_STATE, at.STATE_CONSTANTS)
    uint32[state + at.STATE_COUNT_X] = width
    uint32[state + at.STATE_COUNT_Y] = height
    uint16[state + at.STATE_COUNT_Z] = uint32[grid + 8]
    sizes = extra + at.DISPATCH_SIZES
    word[state + at.STATE_CONSTANTS] = sizes + at.WORD * word[extra + at.DISPATCH_BINDINGS]
    word[state + at.STATE_BINDINGS] = words
    word[state + at.STATE_SIZES] = sizes
    group = stack(at.GROUP_SIZE)
    word[group + at.GROUP_LOCAL] = stack(word[extra + at.DISPATCH_LOCAL_BYTES])
    word[group + at.GROUP_LOCAL_BYTES] = word[extra + at.DISPATCH_LOCAL_BYTES]
    environment = word[extra + at.DISPATCH_ENVIRONMENT]
    for unit in range(begin, end):
        uint32[group + at.GROUP_X] = unit % width
        uint32[group + at.GROUP_Y] = unit // width % height
        word[group + at.GROUP_Z] = unit // width // height
        status = call(word[extra + at.DISPATCH_ENTRY], environment, state, group) & 0xFFFFFFFF
        if status:
            _fault(extra, status)
            return
