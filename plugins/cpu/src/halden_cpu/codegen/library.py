"""The math library's functions, each defined once in a module for each width that is called.

Inline, a sine is 500 lines of LLVM's IR at each site in each copy of the body.
"""

from halden.backend import Type, codegen
from halden_cpu.codegen.builder import ATTRIBUTES, Builder
from halden_cpu.codegen.divergence import Divergence
from halden_cpu.codegen.statements import Emitter
from halden_cpu.codegen.vectors import Value, Vectors
from halden_cpu.targets import Target

#: With the last three, LLVM shares equal calls and moves them out of loops.
_ATTRIBUTES = f"{ATTRIBUTES} noinline memory(none) willreturn speculatable"


def define_routines(out: Builder, target: Target) -> list[str]:
    """The definition of each routine that `out` calls."""
    return [_define(symbol, *what, out, target) for symbol, what in out.routines.items()]


def _define(symbol: str, name: str, kind: Type, lanes: int, caller: Builder, target: Target) -> str:
    routine, out = codegen.math_routine(name, kind), Builder(caller.declarations)
    vectors, stride = Vectors(out, lanes), None if lanes > 1 else 0
    inputs = {each: Value(f"%{each.name}", kind, stride) for each in routine.parameters}
    facts = Divergence(routine.body, dict.fromkeys(routine.parameters, stride), lanes)
    emitter = Emitter(vectors, target, routine.body, facts, dict(inputs.items()))
    emitter.run(routine.body, None)
    spelt = vectors.type(kind, stride)
    out.end(f"ret {spelt} {emitter.read(routine.result).text}")
    parameters = ", ".join(f"{spelt} {each.text}" for each in inputs.values())
    return out.define(f"internal fastcc {spelt} @{symbol}({parameters}) {_ATTRIBUTES}")
