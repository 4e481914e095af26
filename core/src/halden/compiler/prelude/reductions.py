"""The built-in reductions, over items whose number is known only at run time."""

from typing import Any


def total(items: Any, start: Any) -> Any:
    for item in items:
        start = start + item
    return start


def product(items: Any) -> Any:
    result = 1
    for item in items:
        result = result * item
    return result


def least(items: Any) -> Any:
    return min(item for item in items)


def greatest(items: Any) -> Any:
    return max(item for item in items)


def some(items: Any) -> bool:
    return any(item for item in items)


def every(items: Any) -> bool:
    return all(item for item in items)
