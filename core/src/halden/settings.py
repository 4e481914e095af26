"""Environment variables and sizes, as people type them."""

import os
import re
from fractions import Fraction

_SIZE = re.compile(
    r"\s*(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:(%)|([kmgt])(i?)b?|b?)\s*",
    re.IGNORECASE,
)


def read(name: str) -> str:
    """The variable without the spaces around it. An empty one counts as unset."""
    return os.environ.get(name, "").strip()


def parse_size(text: str, name: str, total: int | None = None) -> int:
    """Bytes from text such as "8GiB" or "500 MB", or "80%" of `total` if there is one."""
    match = _SIZE.fullmatch(text)
    examples = "'8GiB' or '500MB'" if total is None else "'8GiB', '500MB' or '80%'"
    problem = f"{name} must be a size such as {examples}, not {text!r}"
    if match is None:
        raise ValueError(problem)
    digits, percent, prefix, binary = match.groups()
    number = Fraction(digits)
    if percent:
        if total is None or number > 100:
            raise ValueError(problem)
        return int(total * number / 100)
    if prefix:
        return int(number * (1024 if binary else 1000) ** (1 + "kmgt".index(prefix.lower())))
    # Other libraries take a share of the memory this way, so "1.0" does not mean one byte.
    if "." in digits and 0 < number <= 1 and total is not None:
        raise ValueError(
            f"{problem}; for that share of the memory, write '{float(number * 100):g}%'"
        )
    if number.denominator != 1:
        raise ValueError(f"{problem}, which has no unit")
    return int(number)
