"""Kernels that are compiled for their arrays' extents, and for what the device offers for those."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import halden as hal
from halden.compiler import frontend
from halden.runtime.commands import variant

pytestmark = pytest.mark.usefixtures("compiled")


class Pair(NamedTuple):
    out: Any
    x: Any


class Holder:
    def __init__(self, out, x):
        self.factor, self.out, self.x = 2, out, x


def plain(out, x):
    i = hal.global_id(0)
    out[i] = x[i] * 2


def in_record(both):
    plain(both.out, both.x)


def rows(count, length):
    return np.arange(count * length, dtype="float32").reshape(count, length)


def recorded(kernel, out, x):
    commands = hal.device().command_buffer()
    commands.launch(kernel, commands.slot(out), commands.slot(x), over=len(x))
    hal.queue().submit(commands.finish(), [out, x])


WAYS = {
    "call": (plain, lambda kernel, out, x: kernel(out, x, over=len(x))),
    "numpy": (plain, lambda kernel, out, x: kernel(out, x.numpy(), over=len(x))),
    "bind": (plain, lambda kernel, out, x: kernel.bind(out, x, over=len(x))()),
    "slots": (plain, recorded),
    "tuple": (in_record, lambda kernel, out, x: kernel(Pair(out, x), over=len(x))),
    "object": (in_record, lambda kernel, out, x: kernel(Holder(out, x), over=len(x))),
}


def check(kernel, call, count, length):
    out = hal.zeros((count, length), "float32")
    call(kernel, out, hal.array(rows(count, length)))
    np.testing.assert_array_equal(out.numpy(), 2 * rows(count, length))


@pytest.mark.parametrize("way", WAYS)
def test_each_length_is_compiled_once(compiled, way):
    function, call = WAYS[way]
    kernel = hal.kernel(function)
    for count, length in [(2, 3), (5, 3), (2, 4), (3, 3), (2, 2), (4, 4), (4, 3)]:
        check(kernel, call, count, length)
    assert compiled() == 3


def test_a_changed_global_replaces_the_variant_of_each_length(compiled):
    factor = 3

    @hal.kernel
    def scale(out, x):
        i = hal.global_id(0)
        out[i] = x[i] * factor

    for length in (2, 3):
        scale(rows(1, length), rows(1, length), over=1)
    factor = 2
    for length in (2, 3, 2, 3):
        check(scale, WAYS["call"][1], 1, length)
    assert compiled() == 4


def test_a_length_that_keeps_changing_is_reported_and_forgotten(compiled, monkeypatch, caplog):
    monkeypatch.setattr(variant, "MAX_COMPOUND_VARIANTS", 2)
    kernel = hal.kernel(plain)
    for length in (2, 3, 4, 5, 4, 2):
        check(kernel, WAYS["call"][1], 1, length)
    assert compiled() == 5
    assert caplog.text.count("shape keeps changing") == 1


def test_the_ir_is_for_the_lengths_that_are_given():
    kernel = hal.kernel(plain)
    assert len({kernel.ir(rows(n, k), rows(n, k), over=n) for n in (2, 5) for k in (2, 3)}) == 2


def test_a_spread_kernel_reports_and_traces_the_users_items(tmp_path):
    @hal.kernel
    def pick(out, x):
        i, j = hal.global_id()
        out[i, j] = x[i + j] * 2

    with hal.trace(tmp_path / "run.json"):
        pick(hal.zeros((2, 3, 2048), "float32"), hal.array(rows(4, 2048)), over=(2, 3))
    assert "group_size" not in (tmp_path / "run.json").read_text()
    for length in (512, 2048):
        pick(hal.zeros((2, 3, length), "float32"), hal.array(rows(3, length)), over=(2, 3))
        with pytest.raises(IndexError) as raised:
            hal.synchronize()
        assert raised.value.work_item == (1, 2)


def test_a_variable_hides_the_matrix_units(mock, monkeypatch):
    offers, translate, x = [], frontend.translate, rows(1, 2)

    def spy(function, signature, options, shapes):
        offers.append(options.tile_support())
        return translate(function, signature, options, shapes)

    monkeypatch.setattr(frontend, "translate", spy)
    kernel = hal.kernel(lambda x: None)
    for value in ("", " 0 ", "1"):
        monkeypatch.setenv("HALDEN_MATRIX_UNITS", value)
        kernel.ir(x, over=1)
    assert [bool(each.matrix_units) for each in offers] == [True, False, True]
    assert all(each.async_copies for each in offers)
    monkeypatch.setenv("HALDEN_MATRIX_UNITS", "off")
    with pytest.raises(ValueError, match="HALDEN_MATRIX_UNITS must be 0 or 1, not 'off'"):
        kernel(x, over=1)
