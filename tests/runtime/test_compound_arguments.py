"""Tuples, records, methods and constants as arguments: what is passed, and when it compiles."""

import abc
import dataclasses
import enum
import functools
import gc
import inspect
import math
import pickle
import weakref
from types import SimpleNamespace
from typing import Any, NamedTuple

import attrs
import ml_dtypes
import numpy as np
import pytest

import halden as hal
from halden.runtime.commands import variant

pytestmark = pytest.mark.usefixtures("compiled")


class Named(NamedTuple):
    out: Any
    value: Any
    unused: Any = None


@dataclasses.dataclass
class Data:
    out: Any
    value: Any
    unused: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    out: Any
    value: Any
    unused: Any = None


@attrs.frozen
class Attrs:
    out: Any
    value: Any
    unused: Any = None


class Plain:
    def __init__(self, out, value, unused=None):
        self.out, self.value, self.unused = out, value, unused

    @hal.kernel
    def put(self, extra=0):
        self.out[0] = self.value + extra


class Mixed(Plain):
    __slots__ = ("value",)


def namespace(out, value, unused=None):
    return SimpleNamespace(out=out, value=value, unused=unused)


RECORDS = [Named, Data, Slotted, Attrs, Plain, Mixed, namespace]


@hal.kernel
def put(record):
    record.out[0] = record.value


@hal.kernel
def apply(out, function):
    out[0] = function(3)


def result(kernel, *args, **named):
    """What the kernel leaves in its first argument. `interpret` must leave the same."""
    found, wanted = hal.zeros(1), hal.zeros(1)
    kernel(found, *args, **named, over=1)
    kernel.interpret(wanted, *args, **named, over=1)
    assert found.numpy().tobytes() == wanted.numpy().tobytes()
    return found.numpy()[0]


# Records


@pytest.mark.parametrize("make", RECORDS)
def test_a_record_changes_without_compiling_in_every_kind_of_call(mock, compiled, make):
    commands = mock.command_buffer()
    commands.launch(put, commands.slot(like=make(hal.zeros(1), 0.0, [])), over=1)
    commands.finish()
    calls = [
        lambda record: put(record, over=1),
        lambda record: put.bind(record, over=1)(),
        lambda record: put.interpret(record, over=1),
        lambda record: hal.queue().submit(commands, [record]),
    ]
    for number, call in enumerate(calls, 1):
        out = hal.zeros(1)
        record = make(out, float(number), [])
        call(record)
        assert out.numpy()[0] == number
        assert record.out is out
    for call in calls[:3]:
        host = np.zeros(1)
        call(make(host, 7.0, []))
        assert host[0] == 7
    assert compiled() == 1
    assert "record.value" in put.ir(make(np.zeros(1), 7.0), over=1)
    assert put.source(record, over=1)


def test_errors_give_the_path(mock):
    @hal.kernel
    def nested(pair, **named):
        pair[1].out[0] = pair[1].value + named["more"]

    def call(out, value=1, more=1):
        nested((0, Named(out, value)), more=more, over=1)

    freed, elsewhere = hal.zeros(1), hal.zeros(1, device="cpu")
    freed.free()
    for out, text in [(freed, "was freed"), (elsewhere, "is on cpu")]:
        with pytest.raises(ValueError, match=rf"argument 'pair\[1\]\.out' {text}"):
            call(out)
    with pytest.raises(OverflowError, match=r"named\['more'\]"):
        call(hal.zeros(1), more=2**70)
    with pytest.raises(hal.CompileError, match=r"pair\[1\]\.value' is a list"):
        call(hal.zeros(1), [1])
    with pytest.raises(TypeError, match=r"'pair\[1\]\.out' is a slot"):
        call(mock.command_buffer().slot(like=1))
    with pytest.raises(TypeError, match=r"'record\.out' is a NumPy array"):
        mock.command_buffer().launch(put, Named(np.zeros(1), 1), over=1)
    with pytest.raises(ValueError, match=r"'record\.value' .* another command buffer"):
        mock.command_buffer().launch(put, Named(freed, mock.command_buffer().slot(1)), over=1)
    for value in ([1], {"a": 1}, object(), b"a"):
        with pytest.raises(TypeError, match=f"argument 'record' is a {type(value).__name__}"):
            put(value, over=1)


def test_a_field_that_is_not_read_may_hold_anything():
    for unused in ({}, np.array(["a"]), hal.zeros(1, "M8[s]"), hal.device(), np.longdouble(1)):
        record = Data(hal.zeros(1), 2, unused)
        put(record, over=1)
        assert record.out.numpy()[0] == 2


class Exporter:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_object_that_exports_an_array_is_no_record():
    for call in (put, put.interpret):
        host = np.zeros(1)
        call(Plain(Exporter(host), 4), over=1)
        assert host[0] == 4


@pytest.mark.parametrize("make", [Data, Plain])
def test_a_record_may_hold_itself(make):
    @hal.kernel
    def around(record):
        record.unused.unused.unused.out[0] = record.unused.unused.value

    first, second = make(None, 5), make(hal.zeros(1), 6)
    first.unused, second.unused = second, first
    for call in (around, around.interpret):
        first.value += 1
        call(first, over=1)
        assert second.out.numpy()[0] == first.value


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float

    @hal.kernel
    def walk(self, out, step):
        here = self
        for _ in range(int(step.x)):
            here = Point(here.x + step.x, here.y + step.y)
        out[0] = 100 * here.x + here.y


def test_a_variable_may_hold_an_argument_and_then_a_new_record():
    assert result(Point(1.0, 2.0).walk, Point(3.0, 4.0)) == 1014
    assert result(Point(1.0, 2.0).walk, Point(0.0, 4.0)) == 102


def test_compiling_does_not_keep_a_record_alive():
    solver = Mixed(hal.zeros(1), np.int8(1))
    out = weakref.ref(solver.out)
    gc.disable()
    try:
        solver.put(over=1)
        del solver
        assert out() is None
    finally:
        gc.enable()


def test_the_same_array_twice_is_one_array_when_interpreted():
    @hal.kernel
    def both(record, again):
        record.out[0] += 1
        again[0] += 1

    out = hal.zeros(1)
    both.interpret(Named(out, 0), out[:], over=1)
    assert out.numpy()[0] == 2


def test_limits_are_refused_before_compiling(mock, compiled):
    out, deep, wide = hal.zeros(1), (), ()
    for _ in range(10_000):
        deep = (deep,)
    for _ in range(30):
        wide = wide, wide
    for value, text in [(deep, "32 levels"), (wide, "4,096 values"), ((0,) * 10**6, "4,096 val")]:
        with pytest.raises(ValueError, match=text):
            put(Named(out, 1, value), over=1)
        with pytest.raises(ValueError, match=text):
            mock.command_buffer().slot(like=value)
    with pytest.raises(ValueError, match=r"'record' takes 471 words .* the limit is 470"):
        put(Named(out, 1, (0,) * 468), over=1)
    assert compiled() == 0


# Methods


def test_only_the_attributes_that_are_read_are_passed(compiled):
    solver = Mixed(hal.zeros(1), 1, hal.zeros(1))
    solver.unused.free()
    for call in (solver.put, solver.put.interpret, functools.partial(Plain.put, solver)):
        solver.value, solver.label = solver.value + 1, str(solver.value)
        call(10, over=1)
        assert solver.out.numpy()[0] == solver.value + 10
    assert compiled() == 1


def test_an_attribute_that_comes_and_goes_hides_that_of_the_class():
    class Defaulted(Plain):
        value = 1

    solver = Defaulted(hal.zeros(1), 0)
    step = solver.put.bind(over=1)
    for value in (None, 2, None, 3.5):
        if value is None:
            del solver.value
        else:
            solver.value = value
        step()
        assert solver.out.numpy()[0] == (value or 1)


def test_bind_reads_a_record_at_each_call_and_a_recording_once(mock):
    first, second = hal.zeros(1), hal.zeros(1)
    record, commands = Data(first, 1), mock.command_buffer()
    step = put.bind(record, over=1)
    commands.launch(put, record, over=1)
    record.out, record.value = second, 2
    step()
    hal.queue().submit(commands.finish())
    assert (first.numpy()[0], second.numpy()[0]) == (1, 2)


def test_no_code_of_the_class_runs_on_the_host(mock):
    events = []

    class Watched(Plain, abc.ABC):
        def __init_subclass__(cls):
            events.append("subclass")

        def __init__(self, *args):
            events.append("init")
            super().__init__(*args)

        def __del__(self):
            events.append("del")

        @property
        def other(self):
            events.append("property")

    solver = Watched(hal.zeros(1), 3)
    before = dict(vars(solver))
    solver.put(over=1)
    solver.put.interpret(1, over=1)
    mock.command_buffer().slot(like=solver)
    for cls in Watched.__subclasses__():
        object.__new__(cls)
    assert events == ["init"]
    assert solver.out.numpy()[0] == 4
    assert all(item is before[name] for name, item in vars(solver).items())


class Kinds:
    SCALE = 2

    @hal.kernel
    def released(out, value):  # noqa: N805
        out[0] = value

    @staticmethod
    @hal.kernel
    def static(out, value):
        out[0] = value

    @hal.kernel
    @staticmethod
    def static_inside(self, value):  # noqa: PLW0211
        self[0] = value

    @hal.kernel
    @classmethod
    def scaled(cls, out, value):
        out[0] = cls.SCALE * value

    @classmethod
    @hal.kernel
    def scaled_outside(cls, out, value):
        out[0] = cls.SCALE * value


class Tripled(Kinds):
    SCALE = 3


def test_static_and_class_methods(mock):
    for owner in (Kinds, Kinds(), Tripled, Tripled()):
        for kernel in (owner.released, owner.static, owner.static_inside):
            assert result(kernel, 5) == 5
        assert result(owner.scaled, 5) == 5 * owner.SCALE
    out, commands = hal.zeros(2), mock.command_buffer()
    Tripled.scaled_outside(out, 1, over=1)
    commands.launch(Tripled().scaled_outside, out[1:], 2, over=1)
    hal.queue().submit(commands.finish())
    assert out.numpy().tolist() == [3, 6]
    with pytest.raises(TypeError, match="only if its first parameter is named self"):
        Kinds().released(1, over=1)


def test_a_bound_kernel_is_like_a_bound_method():
    solver = Plain(np.zeros(1), 1)
    assert isinstance(solver.put, hal.Kernel)
    assert (solver.put.__self__, solver.put.__name__) == (solver, "put")
    assert list(inspect.signature(solver.put).parameters) == ["extra"]
    assert len({solver.put, solver.put, Plain(0, 0).put}) == 2
    copied = pickle.loads(pickle.dumps(solver.put))
    hal.queue().launch(copied, 2, over=1)
    assert (copied.__self__.out[0], solver.out[0]) == (3, 0)


def test_a_bound_method_and_a_callable_pass_their_numbers(compiled):
    class Line:
        def __init__(self, slope):
            self.slope = slope

        def __call__(self, x):
            return self.slope * x

    for slope in (1, 2):
        assert result(apply, Line(slope)) == result(apply, Line(slope).__call__) == 3 * slope
    assert compiled() == 2


# Constants


def test_equal_functions_share_code_whatever_happens_to_their_variables(compiled):
    def times(x, by):
        return x * by

    factors = [1, 1.0, True, 0.0, -0.0, np.float32(1)]
    for by in factors * 2:
        assert result(apply, lambda x: times(x, by)) == 3 * by  # noqa: B023
        assert result(apply, lambda x, by=by: x * by) == 3 * by
        assert result(apply, functools.partial(times, by=by)) == 3 * by
    assert compiled() == 3 * len(factors)


def test_a_function_never_gives_stale_results():
    settings, offset = SimpleNamespace(scale=1), 0
    out, partial = hal.zeros(1), functools.partial(lambda x, by=1: x * by)

    def function(x):
        return x * settings.scale + offset

    steps = apply.bind(out, function, over=1), apply.bind(out, partial, over=1)
    for settings.scale, offset in [(1, 0), (2, 0), (2, 1), (1, 0)]:
        steps[0]()
        assert out.numpy()[0] == function(3) == result(apply, lambda x: x * settings.scale) + offset
        partial.keywords["by"] = settings.scale
        steps[1]()
        assert out.numpy()[0] == partial(3)


def test_a_closure_may_refer_to_itself_or_to_nothing_yet(compiled):
    def make():
        def function(x):
            return x if function is not None else later

        yield function
        later = 0

    assert [result(apply, next(make())) for _ in range(2)] == [3, 3]
    assert compiled() == 1


def test_a_host_call_changes_the_variables_of_the_original():
    @hal.kernel
    def report(function):
        hal.hostcall(function, 1)

    def count_twice():
        total, queue = 0, hal.device("cpu").queue()

        def add(number):
            nonlocal total
            total += number

        for _ in range(2):
            report(add, over=1, queue=queue)
            queue.synchronize()
        return total

    assert [count_twice(), count_twice()] == [2, 2]


def test_the_identity_of_a_constant_is_right_or_refused():
    def make():
        return lambda x: x

    @hal.kernel
    def same(out, first, second):
        out[0] = first is second

    assert result(same, namespace, namespace) == result(same, hal.barrier, hal.barrier) == 1
    assert result(same, make(), namespace) == result(same, make(), None) == 0
    for twin in (make, lambda: hal.constant(Slotted(1, 2))):
        with pytest.raises(hal.CompileError, match="cannot tell if these two are one object"):
            result(same, twin(), twin())


def test_lambdas_from_exec_find_their_source():
    text = "for n in (1, 2):\n    found.append(result(apply, (lambda k: lambda x: x + k)(n)))\n"
    found = []
    exec(text, {"result": result, "apply": apply, "found": found})
    assert found == [4, 5]


class Mode(enum.Enum):
    ADD = 1
    NEGATE = 2


def test_constants_choose_code(compiled):
    @hal.kernel
    def choose(out, mode, size=hal.constant(2), dtype="int8", xp=math):  # noqa: B008
        scratch = hal.local(size, dtype)
        value = xp.sqrt(len(scratch) * scratch.itemsize * 8)
        out[0] = -value if mode is Mode.NEGATE or mode == "negate" else value

    for _ in range(2):
        assert result(choose, Mode.ADD) == result(choose, None) == 4
        assert result(choose, Mode.NEGATE, hal.constant((8,))) == -8
        assert result(choose, "NEGATE".lower(), dtype=np.dtype("i4"), xp=np) == -8
    assert compiled() == 4
    assert [result(apply, each) for each in (abs, float, np.square, np.int8)] == [3, 3, 9, 3]
    for value in ([1], hal.zeros(1), np.zeros(1)):
        with pytest.raises(TypeError, match=r"hal\.constant"):
            hal.constant(value)


def test_equal_frozen_records_are_one_constant(compiled):
    @hal.kernel
    def read(out, record):
        out[0] = record.value

    for make in (Named, Slotted, Attrs):
        assert [result(read, hal.constant(make(None, n))) for n in (1, 2, 1)] == [1, 2, 1]
    assert compiled() == 6


def test_a_constant_that_keeps_changing_is_reported_and_forgotten(compiled, monkeypatch, caplog):
    @hal.kernel
    def store(out, value):
        out[0] = value

    monkeypatch.setattr(variant, "MAX_COMPOUND_VARIANTS", 2)
    values = [0, 1, 2, 3, 2, 0]
    assert [result(store, hal.constant(n)) for n in values] == values
    assert compiled() == 5
    assert caplog.text.count("keeps changing") == 1


# Numbers, and variadic parameters


@hal.kernel
def parts(out, z):
    out[0] = 10 * z.real + z.imag


def test_complex_bfloat16_and_numpy_records_are_numbers_that_change(mock, compiled):
    @hal.kernel
    def fields(out, cell, half):
        out[0] = cell["mass"] * cell["inner"]["z"].imag + half

    def cell(mass):
        dtype = np.dtype([("tag", "u1"), ("mass", "f4"), ("inner", [("z", "c8")])])
        return np.array([(1, mass, (2j,))], dtype)[0]

    for cls in (complex, np.complex64, np.complex128):
        assert [result(parts, cls(z)) for z in (1 + 2j, 3 - 1j)] == [12, 29]
    assert [result(fields, cell(n), ml_dtypes.bfloat16(n / 2)) for n in (1, 3)] == [2.5, 7.5]
    out, commands = hal.zeros(2), mock.command_buffer()
    commands.launch(parts, out, commands.slot(like=np.complex64(0)), over=1)
    slots = commands.slot(like=cell(0)), commands.slot(like=ml_dtypes.bfloat16(0))
    commands.launch(fields, out[1:], *slots, over=1)
    commands.finish()
    for z, wanted in [(4 + 5j, 45), (2, 20)]:
        hal.queue().submit(commands, [z, cell(4), 1.001])
        assert out.numpy().tolist() == [wanted, 9]
    assert compiled() == 4
    with pytest.raises(TypeError, match=r"bindings\[2\] must be a bfloat16"):
        hal.queue().submit(commands, [1, cell(4), 1j])


@pytest.mark.parametrize("base", [int, float, complex, np.float32])
def test_a_number_that_overrides_arithmetic_is_refused(mock, base):
    odd = type("Odd", (base,), {"__mul__": lambda self, other: 0})(1)
    with pytest.raises(TypeError, match="'z' is a Odd, whose class overrides arithmetic"):
        parts(hal.zeros(1), odd, over=1)
    commands = mock.command_buffer()
    commands.slot(like=base(1))
    with pytest.raises(TypeError, match=r"bindings\[0\] must be"):
        hal.queue().submit(commands.finish(), [odd])
    assert result(parts, type("Tagged", (base,), {})(2)) == 20


def test_integer_enums_are_plain_numbers(compiled):
    flags, levels = enum.IntFlag("Flags", "A B"), enum.IntEnum("Levels", "A B")
    assert [result(parts, n) for n in (flags.A | flags.B, levels.B, 1)] == [30, 20, 10]
    assert compiled() == 1


def test_variadic_parameters():
    @hal.kernel
    def mix(out, first=1, /, *rest, scale=(10,), **named):
        out[0] = first + scale[0] * sum(rest) + (100 * named["first"] if len(named) else 0)

    assert result(mix) == 1
    assert result(mix, 2, 3, 4) == 72
    assert result(mix, 2, 3, other=None, first=5, scale=(20,)) == 562


# Slots


def test_slots_inside_a_record(mock):
    commands, out = mock.command_buffer(), hal.zeros(1)
    solver = Plain(commands.slot(like=out), commands.slot(like=np.int8(0)))
    commands.launch(solver.put, 1, over=1)
    hal.queue().submit(commands.finish(), [out, 5])
    assert out.numpy()[0] == 6


def test_a_binding_must_be_like_its_record(mock):
    commands, out = mock.command_buffer(), hal.zeros(1)
    with pytest.raises(TypeError, match=r"bindings\[0\]\.value would be a ndarray"):
        commands.slot(like=Named(out, np.zeros(1)))
    commands.launch(put, commands.slot(like=Data(out, 1, ("fast",))), over=1)
    commands.finish()
    extended = Data(out, 1, ("fast",))
    extended.more = 1
    for binding, error, text in [
        (Named(out, 1, ("fast",)), TypeError, " is a Named, but its slot is a Data"),
        (Data(hal.zeros(2), 1, ("fast",)), ValueError, r"\.out is float64 of shape \(2,\)"),
        (Data(out, 1.5, ("fast",)), TypeError, r"\.value must be a int64"),
        (Data(out, 1, ("slow",)), ValueError, r"\.unused\[0\] is 'slow', but .* for 'fast'"),
        (Data(out, 1, ()), ValueError, r"\.unused is unlike its slot: the binding has no"),
        (extended, ValueError, r" is unlike its slot: its slot has no bindings\[0\]\.more"),
    ]:
        with pytest.raises(error, match=r"bindings\[0\]" + text):
            hal.queue().submit(commands, [binding])
    hal.queue().submit(commands, [Data(out, 8, ("fast",))])
    assert out.numpy()[0] == 8
