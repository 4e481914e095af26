"""`help()` gives the meaning of each field of the records that backends and their users see.

It shows docstrings, and not the `#:` comments beside fields.
"""

import inspect
import re

import attrs
import pytest

from halden import backend, records
from halden.backend import codegen, ir


def fields(kind):
    if attrs.has(kind):
        return [field.name for field in attrs.fields(kind)]
    return [name for name in inspect.get_annotations(kind) if not name.startswith("_")]


def undescribed(kind):
    return [name for name in fields(kind) if not re.search(f"`{name}`", kind.__doc__ or "")]


PUBLIC = {
    f"{value.__module__}.{name}": value
    for module in (backend, codegen, ir, records)
    for name, value in vars(module).items()
    if inspect.isclass(value) and value.__module__.startswith("halden.") and fields(value)
}


def test_the_records_are_found():
    wanted = {codegen.Dialect, codegen.GridLaunch, ir.Global, backend.Limits, backend.DeviceFactory}
    assert wanted < set(PUBLIC.values())


def test_a_comment_does_not_count():
    @attrs.frozen
    class Window:
        """Some `rows` of a table, from an offset."""

        rows: int
        #: In elements.
        offset: int

    assert undescribed(Window) == ["offset"]


@pytest.mark.parametrize("kind", PUBLIC.values(), ids=PUBLIC)
def test_each_field_is_described_in_the_docstring_of_its_class(kind):
    assert undescribed(kind) == []
