"""What a mock device can offer for large values. Its units are small, and laid out irregularly."""

from halden.backend import MatrixUnit, TileSupport

_DTYPES = ("float16", "bfloat16")
_ITEMS = ((0, 2), (1, 0), (2, 0))
_ELEMENTS = ((0, 1), (4, 0), (0, 4))

#: Nothing.
NO_TILES = TileSupport()
#: Asynchronous copies, and units whose team is one subgroup.
PLAIN_TILES = TileSupport(
    matrix_units=tuple(
        MatrixUnit(dtype=dtype, shape=(8, 8, 8), items=_ITEMS, elements=_ELEMENTS)
        for dtype in _DTYPES
    ),
    async_copies=True,
)
_SWIZZLED = tuple(
    MatrixUnit(
        dtype=dtype, shape=(16, 8, 16), items=(*_ITEMS, (8, 0)), elements=_ELEMENTS, swizzled=True
    )
    for dtype in _DTYPES
)
#: The same, after swizzled units whose team is two subgroups.
SWIZZLED_TILES = TileSupport(matrix_units=_SWIZZLED + PLAIN_TILES.matrix_units, async_copies=True)
