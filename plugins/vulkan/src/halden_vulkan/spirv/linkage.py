"""What generated modules and the code that loads and launches them agree on.

Some things are settled only when a module is loaded, so that one module suits many devices.
"""

import struct
from collections.abc import Sequence

from halden.backend import Binary

#: Specialization constants. Whether the words are in memory instead of push constants:
FROM_TABLE = 0
#: After how many loop rounds the driver gives up, or zero if it never does:
LOOP_LIMIT = 1
#: Whether the driver is lavapipe, which needs workarounds that would slow other drivers down:
ON_LAVAPIPE = 2

#: The transfer kernel's shape. Each item writes one aligned piece of the destination.
PIECE_BYTES = 16
GROUP_ITEMS = 128
ROW_GROUPS = 32768
#: Bits of its last word. The others are the destination, the source and the size.
DST_IN_TABLE, SRC_IN_TABLE, SRC_IS_PATTERN = 1, 2, 4

HEADER_WORDS = 5
_OP_EXECUTION_MODE, _OP_CAPABILITY = 16, 17
#: Each float control's capability and execution mode. They are spelt out here so that loading a
#: cached kernel need not import the grammar.
FLOAT_CONTROLS = {
    "DenormPreserve": (4464, 4459),
    "SignedZeroInfNanPreserve": (4466, 4461),
    "RoundingModeRTE": (4467, 4462),
}


def add_float_controls(binary: Binary, controls: Sequence[tuple[str, int]]) -> bytes:
    """The module with each of the device's float controls that concerns a width that it uses."""
    notes, code = binary.notes, binary.code
    wanted = [(name, width) for name, width in controls if width in notes["float_widths"]]
    if "FloatControls2" in notes["capabilities"]:
        # Under this mode NVIDIA's driver fuses nothing. `Target.contract` promises its effect.
        wanted = [each for each in wanted if each != ("RoundingModeRTE", 32)]
    capabilities = b"".join(
        struct.pack("=2I", 2 << 16 | _OP_CAPABILITY, FLOAT_CONTROLS[name][0])
        for name in sorted({name for name, _ in wanted})
    )
    modes = b"".join(
        struct.pack(
            "=4I", 4 << 16 | _OP_EXECUTION_MODE, notes["entry"], FLOAT_CONTROLS[name][1], width
        )
        for name, width in wanted
    )
    first, second = 4 * HEADER_WORDS, 4 * notes["modes_at"]
    return code[:first] + capabilities + code[first:second] + modes + code[second:]
