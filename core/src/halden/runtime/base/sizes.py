"""Byte counts, checked, and as people read them."""

import operator
from typing import TypeAlias

from halden import settings

#: An int that fits 64 bits with its sign. The compiled build keeps it as a C integer.
Int64: TypeAlias = int


def parse(value: int | str, total: int, name: str) -> int:
    """Bytes from a number, or text such as "8GiB", "500 MB" or "80%" of `total`."""
    if isinstance(value, str):
        return settings.parse_size(value, name, total)
    if isinstance(value, float) and 0 < value <= 1:
        raise TypeError(f"{name} must be an int or a size such as '{100 * value:g}%', not {value}")
    return check_count(value, name)


def check_count(value: int, name: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {value!r}") from None
    if count < 0:
        raise ValueError(f"{name} cannot be negative, but is {count}")
    return count


def describe(nbytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if 1 << power <= nbytes < 1 << 200:
            return f"{nbytes / (1 << power):.4g} {unit}"
    return f"{nbytes} bytes"
