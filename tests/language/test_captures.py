"""A kernel follows the Python state that it read: old code never runs."""

import functools
import types

import numpy as np
import pytest

import halden as hal


@pytest.fixture
def result():
    def launch(kernel):
        out = hal.zeros(1, "float64")
        kernel(out, over=1)
        return out.numpy()[0]

    with hal.use("cpu"):
        yield launch


def test_equal_globals_of_other_types_and_signs_give_new_code(define, result):
    function = define("def f(out): out[0] = math.copysign(np.int8(127) + V, V or V)", V=1)
    kernel = hal.kernel(function)
    for value, wanted in [(1, 128), (1.0, 128), (0.0, 127), (-0.0, -127), (np.int16(2), 129)]:
        function.__globals__["V"] = value
        assert result(kernel) == wanted
    wraps = define("def f(out): out[0] = np.True_ + V + np.int8(127)", V=1)
    kernel = hal.kernel(wraps)
    for value, wanted in [(1, 129), (True, -128), (1.0, 129)]:
        wraps.__globals__["V"] = value
        assert result(kernel) == wanted


def test_a_closure_follows_its_variable(result):
    value = 1

    @hal.kernel
    def kernel(out):
        out[0] = value

    assert result(kernel) == 1
    value = 2
    assert result(kernel) == 2


def test_a_helper_that_wraps_one_of_the_languages_is_still_followed(result):
    value = 1

    @functools.wraps(hal.Random, updated=())
    def helper():
        return value

    @hal.kernel
    def kernel(out):
        out[0] = helper()

    assert result(kernel) == 1
    value = 2
    assert result(kernel) == 2


def test_a_helper_reached_indirectly_is_followed_through_every_change(define, result):
    library = types.ModuleType("library")
    library.inner = define("def f(a=1, *, b=10): return a + b + C", C=100)
    outer = define("def f(): return library.inner()", library=library)
    kernel = hal.kernel(define("def f(out): out[0] = outer()", outer=outer))
    assert result(kernel) == 111
    library.inner.__globals__["C"] = 200
    assert result(kernel) == 211
    library.inner.__defaults__ = (2,)
    assert result(kernel) == 212
    library.inner.__kwdefaults__["b"] = 20
    assert result(kernel) == 222
    library.inner.__code__ = define("def f(a, *, b): return a * b").__code__
    assert result(kernel) == 40
    library.inner = define("def f(): return -1")
    assert result(kernel) == -1


def test_a_new_global_hides_a_built_in(define, result):
    function = define("def f(out): out[0] = abs(-3)")
    kernel = hal.kernel(function)
    assert result(kernel) == 3
    function.__globals__["abs"] = define("def f(v): return v")
    assert result(kernel) == -3


def test_attributes_and_methods_of_an_object_are_followed(define, result):
    class Model:
        rate = 2

        def step(self):
            return self.rate

    model = Model()
    kernel = hal.kernel(define("def f(out): out[0] = model.step()", model=model))
    assert result(kernel) == 2
    model.rate = 3
    assert result(kernel) == 3
    Model.step = define("def f(self): return -self.rate")
    assert result(kernel) == -3
    model.step = define("def f(): return 7")
    assert result(kernel) == 7


def test_an_attribute_that_cannot_be_watched_is_refused(define, translate):
    class Clock:
        def __getattr__(self, name):
            return float(id(self))

    with pytest.raises(hal.CompileError, match=r"clock\.now is computed anew"):
        translate(define("def f(): print(clock.now)", clock=Clock()))


def test_a_captured_device_array_is_refused_by_name(define, result):
    kernel = hal.kernel(define("def f(out): out[0] = table[0]", table=hal.zeros(1, "int32")))
    with pytest.raises(hal.CompileError, match=r"'table'.* is mutable(?s:.*)as an argument"):
        result(kernel)


def test_the_libraries_own_attributes_cost_a_launch_nothing(define, translate):
    function = define("def f(): print(np.sqrt(math.pi), hal.global_id(0))", hal=hal)
    names = {assumption.name for assumption in translate(function).assumptions}
    assert names == {"__code__", "print", "np", "math", "hal"}


def test_a_changed_helper_is_seen_by_the_next_process(run_child, tmp_path):
    script = """
        import halden as hal, physics
        out = hal.zeros(1, "int32")
        @hal.kernel
        def kernel(out):
            out[0] = physics.value()
        kernel(out, over=1)
        print(out.numpy()[0])
    """
    env = {"HALDEN_DEVICE": "cpu", "PYTHONDONTWRITEBYTECODE": "1"}
    for value in ("1", "2"):
        (tmp_path / "physics.py").write_text(f"def value():\n    return {value}\n")
        assert run_child(script, env=env).stdout.strip() == value
