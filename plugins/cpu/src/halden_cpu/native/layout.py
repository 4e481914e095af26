"""The structures that Python and the native workers share. Offsets and sizes are in bytes.

Every field is a 64-bit word. Fields that different threads write are on different cache lines.
"""

WORD = 8
LINE = 64
FOREVER = 2**63 - 1
#: How long a thread looks for work before it sleeps. Waking one takes about half as long.
SPIN_NANOSECONDS = 100_000
#: Of each worker. Shared and local arrays live there; pages cost nothing until they are touched.
STACK_BYTES = 64 << 20
#: The most that one group may keep on the stack.
MAX_FRAME_BYTES = 60 << 20
#: The one symbol of a kernel's object, which is a program's function.
KERNEL_ENTRY = "halden_kernel"

# A counter only rises, and threads can sleep until it reaches a value.

VALUE = 0
#: The lowest value that a sleeper waits for, or FOREVER. Written under the mutex.
WANTED = 8
#: The clock that the condition's timeouts use.
CLOCK = 16
MUTEX = 64
CONDITION = 128
COUNTER_SIZE = 192

# The pool.

#: A counter of the jobs that have been offered to the helpers.
OFFERS = 0
#: The most threads that work on one job: its stream's leader and the helpers.
THREADS = 192
#: A list through NEXT_STREAM. Streams are reused, and never leave it.
FIRST_STREAM = 200
POOL_SIZE = 256

# A helper.

HELPER_POOL = 0
HELPER_NUMBER = 8
HELPER_SIZE = 16

# A stream.

#: Counters of queued commands. Those that run on the caller are in neither.
SUBMITTED = 0
COMPLETED = 192
#: A counter of the helpers' visits that have ended.
DEPARTURES = 384
POOL = 576
NEXT_STREAM = 584
#: The node that the leader starts from.
FIRST_NODE = 592
LAST_NODE = 640
#: Whether helpers may join the job. Its other fields change only while no helper can see them.
JOB_OPEN = 704
JOB_FUNCTION = 712
JOB_WORDS = 720
JOB_EXTRA = 728
JOB_UNITS = 736
JOB_CHUNK = 744
JOB_CHUNKS = 752
ARRIVALS = 768
#: For each thread, a line that holds the next chunk of its share.
CURSORS = 832

# A program says how to run one kind of command. A command is a number of independent units, and
# `function(words, begin, end, extra)` runs a range of them. `words` is what a recording's table
# can change, and `extra` is the rest.

FUNCTION = 0
COUNTING = 8
RANK = 16
#: Where `extra` starts among the words of a packet.
EXTRA_OFFSET = 24
#: The fewest units that are worth a thread. Chunks are multiples of it.
GRAIN = 32
#: The most units that may run on the caller.
INLINE_UNITS = 40
#: The fewest grains in a chunk, as long as that leaves a chunk for each thread.
LEAST_GRAINS = 48
PROGRAM_SIZE = 56
#: The units are the product of RANK words after the first, `extra`'s first word, or a grid.
BY_SHAPE, BY_EXTRA, BY_GRID = range(3)

# A packet is one command. Queued, it is a node, whose first word points to the next.

PACKET_STREAM = 0
NEXT_NODE = 0
PACKET_SIZE = 8
PACKET_PROGRAM = 16
PACKET_WORDS = 24

# A step is one command of a recording. Its words are at STEP_WORDS + (table & STEP_TABLE_MASK).

STEP_PROGRAM = 0
STEP_WORDS = 8
STEP_TABLE_MASK = 16
STEP_EXTRA = 24
STEP_SIZE = 32

# The `extra` of a dispatch. Its words are the bindings, then the grid's address if indirect.

DISPATCH_ENTRY = 0
DISPATCH_ENVIRONMENT = 8
#: The device's cell for the first status other than success that a function gave.
DISPATCH_FAULT = 16
DISPATCH_LOCAL_BYTES = 24
DISPATCH_BINDINGS = 32
DISPATCH_INDIRECT = 40
#: Three uint32.
DISPATCH_GRID = 48
#: IREE's dispatch state, less the counts of groups and the pointers.
DISPATCH_STATE = 64
#: The size of each binding, and then the constants.
DISPATCH_SIZES = 88
MAX_GRID_X = 2**31 - 1
MAX_GRID_YZ = 2**16 - 1
#: The status of an indirect grid that is past the limit.
GRID_FAULT = -1

# IREE's iree_hal_executable_dispatch_state_v0_t and iree_hal_executable_workgroup_state_v0_t.

STATE_COUNT_X = 12
STATE_COUNT_Y = 16
STATE_COUNT_Z = 20
STATE_CONSTANTS = 24
STATE_BINDINGS = 32
STATE_SIZES = 40
STATE_SIZE = 48
GROUP_X = 0
GROUP_Y = 4
#: A uint16, followed by a reserved field and the processor's number, which stay zero.
GROUP_Z = 8
GROUP_LOCAL = 16
GROUP_LOCAL_BYTES = 24
GROUP_SIZE = 32
