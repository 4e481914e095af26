"""Turns a kernel's IR into a SPIR-V module. `halden_vulkan.kernel` describes how it is called."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from halden.backend import Binary, Feature, Type, UnsupportedError, codegen, ir
from halden.backend.codegen import status, walk
from halden_vulkan.spirv import approximate, subgroups
from halden_vulkan.spirv.arithmetic import Arithmetic, unknown_zero
from halden_vulkan.spirv.builder import Builder, Value, Variable
from halden_vulkan.spirv.linkage import FROM_TABLE, LOOP_LIMIT
from halden_vulkan.spirv.matrices import Sums
from halden_vulkan.spirv.memory import Memory, Place
from halden_vulkan.spirv.runs import VECTOR_BYTES, Runs
from halden_vulkan.target import Target

#: Vulkan promises this much shared memory, so a bundle's kernel may count on it.
_LEAST_SHARED = 16 << 10
_MOST_COPIES = 16


def compile_kernel(kernel: ir.Kernel, target_name: str) -> Binary:
    target = Target.parse(target_name)
    if Feature.HOSTCALL in kernel.info.features:
        raise UnsupportedError(f"{kernel.info.name} uses hal.hostcall, which Vulkan cannot do")
    grid = codegen.to_grid(
        attrs.evolve(kernel, spare_shared=kernel.spare_shared or _LEAST_SHARED),
        codegen.GridTarget(
            max_grid=(2**31 - 1 if target.grid31 else 65535, 65535, 65535),
            group_items=256 if target.group256 else 128,
            item_bytes=16 if _gains_from_coarsening(kernel, target) else 0,
        ),
        ir.LIBRARY_MATH | approximate.available(target),
    )
    emitter = _Emitter(grid, target)
    module = emitter.builder.module
    code = module.assemble(math.prod(grid.plan.group_size))
    notes = {
        "plan": grid.plan.to_json(),
        "direct": emitter.direct,
        "pushes_extra": emitter.pushes_extra,
        "capabilities": sorted(module.capabilities),
        "shared_bytes": emitter.memory.shared_bytes,
        "float_widths": sorted(module.float_widths),
        "entry": module.entry,
        "modes_at": module.modes_at,
    }
    return Binary(code, notes)


def _gains_from_coarsening(kernel: ir.Kernel, target: Target) -> bool:
    """On a CPU, or where each store is a loop, it would only lengthen the code."""
    sizes = {s.memory.type.size for s in walk.statements(kernel.body) if isinstance(s, ir.Store)}
    return (
        not target.software and (target.int8 or 1 not in sizes) and (target.int16 or 2 not in sizes)
    )


def _writes_global(block: ir.Block) -> bool:
    return any(
        each.effects.writes and isinstance(walk.memory(each), ir.Global)
        for each in walk.statements(block)
    )


def _walks_local_array(loop: ir.For) -> bool:
    """Such an array stays in registers only if the loop is unrolled in full.

    NVIDIA's driver stops at eight copies by itself, which makes a radix sort a quarter slower.
    """
    short = isinstance(loop.count, ir.Const) and loop.count.value <= _MOST_COPIES
    if not short or walk.contains(loop.body, ir.For, ir.Loop, ir.Barrier):
        return False
    memories = map(walk.memory, walk.statements(loop.body))
    return any(isinstance(each, ir.Scratch) and each.space == "local" for each in memories)


def _variables_in_memory(body: ir.Block, inputs: Sequence[ir.Var]) -> list[ir.Var]:
    """Those that are assigned twice, or read outside the block that assigns them.

    The rest need no variable, only the id of their value.
    """
    assigned: set[ir.Var] = set()
    result: set[ir.Var] = set()
    visible: set[ir.Var] = set(inputs)

    def visit(block: ir.Block, defined: list[ir.Var]) -> None:
        for statement in block:
            read = walk.leaves(*walk.expressions(statement))
            result.update(v for v in read if isinstance(v, ir.Var) and v not in visible)
            if (target := walk.target(statement)) is not None:
                if target in assigned:
                    result.add(target)
                assigned.add(target)
                visible.add(target)
                defined.append(target)
            for inner in walk.blocks(statement):
                visit(inner, [])
        visible.difference_update(defined)

    visit(body, [])
    return sorted(result, key=lambda each: each.name)


class _Emitter:
    def __init__(self, grid: codegen.GridKernel, target: Target) -> None:
        self._kernel = kernel = grid.kernel
        self._group_size = grid.plan.group_size
        self.builder = builder = Builder()
        self._arithmetic = Arithmetic(builder, target, kernel.info.fast_math, kernel.info.spread)
        self.memory = Memory(builder, target, self._arithmetic, math.prod(self._group_size))
        #: A spread kernel has the copies that it wants, and on a CPU more are slow to compile.
        self._unrolls = not (target.software or kernel.info.spread)
        self._values: dict[ir.Var | ir.Id, Value] = {}
        self._variables: dict[ir.Var, Variable] = {}
        #: Whether a barrier at this point has to order accesses to global memory too.
        self._orders_global = _writes_global(kernel.body)

        self._products = [
            each for each in walk.statements(kernel.body) if isinstance(each, ir.MatrixMultiply)
        ]
        if self._products:
            builder.module.use_vulkan_memory_model()
        self._sums: dict[ir.Memory, Sums] = {}
        changing = _variables_in_memory(kernel.body, kernel.words) if kernel.info.spread else ()
        self._runs = Runs(kernel, changing)

        self._extra = extra = grid.plan.extra_words
        self.pushes_extra = extra < target.push_words
        #: Where the launch's words, or their address, are among the push constants.
        self._first = extra if self.pushes_extra else 1
        #: Whether the launch's words fit in push constants.
        self.direct = len(kernel.words) <= target.push_words
        self._pushed = builder.push_constants(len(kernel.words) if self.direct else self._first + 1)

        body = builder.module.new_id()
        with builder.procedure(body):
            if walk.contains(kernel.body, ir.Barrier):
                self._stop_padding_lanes()
            self._start()
            self._block(kernel.body)
        with builder.procedure(builder.module.entry):
            builder.call(body)
            if builder.has_loops:
                self._report_cut_loops()

    def _start(self) -> None:
        kernel = self._kernel
        self._declare_scratch()
        self._declare(kernel.body, kernel.words)
        read = walk.reads(kernel.body)
        for index, word in enumerate(kernel.words):
            if word in read:
                self._values[word] = self._word(index).bits_as(self._arithmetic.register(word.type))
        for place in sorted((each for each in read if isinstance(each, ir.Id)), key=repr):
            self._values[place] = self._id(place).to(Type.I64)

    def _declare_scratch(self) -> None:
        needs_integers = {
            each.memory
            for each in walk.statements(self._kernel.body)
            if isinstance(each, ir.Atomic) and not self.memory.is_native(each.op, each.memory.type)
        }
        units = {each.memory: each.unit for each in self._products}
        # Operands and vectors must be aligned, and a driver packs the arrays in any order.
        multiple = VECTOR_BYTES if units or self._runs.arrays else 1
        for scratch in self._kernel.scratch:
            if scratch in units:
                self._sums[scratch] = Sums(self.builder, scratch, units[scratch])
            else:
                width = VECTOR_BYTES // 4 if scratch in self._runs.arrays else 1
                self.memory.declare(scratch, scratch in needs_integers, multiple, width)

    def _declare(self, body: ir.Block, inputs: Sequence[ir.Var]) -> None:
        for variable in _variables_in_memory(body, inputs):
            register = self._arithmetic.register(variable.type)
            self._variables[variable] = self.builder.variable(register)
            self.builder.module.name(self._variables[variable].id, variable.name)

    def _word(self, index: int) -> Value:
        builder = self.builder
        launch_words = len(self._kernel.words) - self._extra
        if index >= launch_words and self.pushes_extra:
            return self._pushed(index - launch_words)
        if index >= launch_words:
            return self._load_word(self._pushed(0) + 8 * (index - launch_words))

        def from_table() -> Value:
            return self._load_word(self._pushed(self._first) + 8 * index)

        if not self.direct:
            return from_table()
        wanted = builder.specialization(FROM_TABLE).ne(0)
        return builder.either(
            wanted, Type.U64, from_table, lambda: self._pushed(self._first + index)
        )

    def _load_word(self, address: Value) -> Value:
        return self.memory.load(self.memory.at_address(address, Type.U64), Type.U64)

    def _id(self, place: ir.Id) -> Value:
        """Groups are laid out along x, the only shape whose subgroups are runs of items."""
        builder = self.builder
        if place.kind == "group":
            return builder.built_in("WorkgroupId", place.axis)
        if place.kind != "local":
            name = "SubgroupLocalInvocationId" if place.kind == "lane" else "SubgroupSize"
            return subgroups.built_in(builder, name)
        index = builder.built_in("LocalInvocationId", 0)
        if (inner := math.prod(self._group_size[: place.axis])) > 1:
            index /= inner
        if math.prod(self._group_size[place.axis + 1 :]) > 1:
            index %= self._group_size[place.axis]
        return index

    def _stop_padding_lanes(self) -> None:
        """lavapipe runs a group's last, partial subgroup with all its lanes.

        The extra ones load zeros, so they may stay in a loop that the others have left. Their
        subgroup then waits at a barrier that no other reaches, and is never resumed.
        """
        builder = self.builder
        with builder.when(builder.specialization(LOOP_LIMIT).ne(0)):
            items = unknown_zero(builder) + math.prod(self._group_size)
            with builder.when(builder.built_in("LocalInvocationId", 0) >= items):
                builder.finish()

    def _report_cut_loops(self) -> None:
        """Turns a driver's silent limit on loops into an error.

        lavapipe gives each subgroup one budget of rounds for all its loops. Once that is spent,
        every loop ends after its first round, so a last loop of two rounds reveals it.
        """
        builder, memory = self.builder, self.memory
        limit = builder.specialization(LOOP_LIMIT)
        with builder.when(limit.ne(0)):
            wanted = unknown_zero(builder) + 2
            rounds = builder.variable(Type.U32, wanted.like(0))
            with builder.loop():
                with builder.when(rounds.get() >= wanted):
                    builder.leave()
                rounds.set(rounds.get() + 1)
            with builder.when(rounds.get().ne(wanted)):
                block = self._load_word(self._word(0))
                claim = memory.at_address(block + 8 * status.CLAIM, Type.U32)
                claimed = memory.atomic("cas", claim, Type.U32, wanted.like(1), wanted.like(0))
                with builder.when(claimed.eq(0)):
                    for position, value in (
                        (status.KERNEL_ID, block.like(self._kernel.info.id)),
                        (status.SITE, block.like(status.LOOP_LIMIT_SITE)),
                        (status.VALUES, limit.to(Type.U64)),
                    ):
                        memory.store(
                            memory.at_address(block + 8 * position, Type.U64), Type.U64, value
                        )

    # Statements

    def _block(self, block: ir.Block) -> None:
        runs = self._runs.within(block)
        elements: dict[int, Value] = {}
        for position, s in enumerate(block):
            if not self.builder.reachable:
                return
            if position in runs and isinstance(s, ir.Load | ir.Store):
                self._in_run(s, position, runs[position], elements)
            else:
                self._statement(s)

    def _in_run(
        self, s: ir.Load | ir.Store, position: int, run: codegen.Run, elements: dict[int, Value]
    ) -> None:
        """The `elements` are those in transit, by the position of their statement."""
        kind, value = run.memory.type, self._evaluator()

        def place() -> Place:
            base, count = value(run.base), len(run.positions)
            if isinstance(run.memory, ir.Global):
                return self.memory.run_at_address(base + run.offset * kind.size, kind, count)
            # With the constant added last, a driver can make it part of the instruction.
            return self.memory.entry(run.memory, (base >> 2) + (run.offset >> 2))

        if isinstance(s, ir.Load):
            if position == min(run.positions):
                loaded = self.memory.load_run(place(), kind)
                elements.update(zip(run.positions, loaded, strict=True))
            self._assign(s.target, elements.pop(position))
        else:
            elements[position] = value(s.value)
            if position == max(run.positions):
                self.memory.store_run(place(), kind, [elements.pop(n) for n in run.positions])

    def _assign(self, target: ir.Var, value: Value) -> None:
        if target in self._variables:
            self._variables[target].set(value)
        else:
            self._values[target] = value

    def _statement(self, s: ir.Statement) -> None:
        builder, memory, value = self.builder, self.memory, self._evaluator()
        match s:
            case ir.Assign():
                self._assign(s.target, value(s.value))
            case ir.Load() if s.memory in self._sums:
                self._assign(
                    s.target, memory.load(self._sums[s.memory].element(s.offset), Type.F32)
                )
            case ir.Store() if s.memory in self._sums:
                memory.store(self._sums[s.memory].element(s.offset), Type.F32, value(s.value))
            case ir.MatrixMultiply():
                self._sums[s.memory].add_product(s, memory, value)
            case ir.Load():
                place = self._place(s.memory, value(s.offset))
                self._assign(s.target, memory.load(place, s.memory.type))
            case ir.Store():
                memory.store(self._place(s.memory, value(s.offset)), s.memory.type, value(s.value))
            case ir.Atomic():
                kind = s.memory.type
                place = self._place(s.memory, value(s.offset), not memory.is_native(s.op, kind))
                expected = None if s.expected is None else value(s.expected)
                self._assign(s.target, memory.atomic(s.op, place, kind, value(s.value), expected))
            case ir.If(otherwise=()):
                with builder.when(value(s.condition)):
                    self._block(s.then)
            case ir.If(then=then, otherwise=otherwise):
                builder.branch(
                    value(s.condition), lambda: self._block(then), lambda: self._block(otherwise)
                )
            case ir.For():
                self._for(s, value(s.count))
            case ir.Loop():
                with self._loop(s.body):
                    self._block(s.body)
            case ir.Break():
                builder.leave()
            case ir.Continue():
                builder.next_round()
            case ir.Return():
                builder.finish()
            case ir.Barrier():
                self._barrier()
            case ir.Subgroup():
                self._assign(s.target, self._subgroup(s, value))
            case _:
                raise UnsupportedError(f"Vulkan kernels cannot hold a {s.__class__.__name__}")

    def _place(self, memory: ir.Memory, offset: Value, as_integer: bool = False) -> Place:
        if isinstance(memory, ir.Scratch):
            return self.memory.in_scratch(memory, offset)
        address = self._evaluator()(memory.address) + offset * memory.type.size
        # The status block, which is the system's memory, is always there.
        return self.memory.at_address(address, memory.type, as_integer, not memory.system)

    def _for(self, loop: ir.For, count: Value) -> None:
        builder = self.builder
        if isinstance(loop.count, ir.Const) and 0 <= loop.count.value < 2**31:
            count = builder.constant(loop.count.value, Type.U32)
        upcoming = builder.variable(count.type, count.like(0))
        with self._loop(
            loop.body, "Unroll" if self._unrolls and _walks_local_array(loop) else "None"
        ):
            counter = upcoming.get()
            with builder.when(counter >= count):
                builder.leave()
            upcoming.set(counter + 1)
            self._assign(loop.counter, counter.to(Type.I64))
            self._block(loop.body)

    @contextlib.contextmanager
    def _loop(self, body: ir.Block, control: str = "None") -> Iterator[None]:
        """A spread kernel's loop that only reads global memory has it ordered just at its ends.

        On NVIDIA GPUs, a barrier that orders it adds a fence, which slows a product by up to 5%.
        """
        at_ends = (
            self._kernel.info.spread
            and self._orders_global
            and walk.contains(body, ir.Barrier)
            and not (_writes_global(body) or walk.contains(body, ir.Return))
        )
        # NVIDIA's driver would make eight copies, and a product may then take a fifth longer.
        is_pipeline = walk.contains(body, ir.MatrixMultiply) and walk.contains(body, ir.Barrier)
        if at_ends:
            self._barrier()
            self._orders_global = False
        with self.builder.loop("DontUnroll" if is_pipeline else control):
            yield
        if at_ends:
            self._orders_global = True
            if self.builder.reachable:
                self._barrier()

    def _barrier(self) -> None:
        builder = self.builder
        spaces = ("WorkgroupMemory", "UniformMemory")[: 1 + self._orders_global]
        group = builder.enum("Scope", "Workgroup")
        if builder.module.has_vulkan_memory_model:
            spaces += ("MakeAvailable", "MakeVisible")
        semantics = builder.enum("MemorySemantics", "AcquireRelease", *spaces)
        builder.emit("ControlBarrier", group, group, semantics)

    def _subgroup(self, s: ir.Subgroup, value: Callable[[ir.Expr], Value]) -> Value:
        if s.op == "ballot":
            return subgroups.ballot(value(s.value))
        if s.lane is not None:
            return subgroups.shuffle(value(s.value), value(s.lane))
        number = self._arithmetic.number(value(s.value), s.value.type)
        return self._arithmetic.stored(subgroups.reduce(s.op, number), s.value.type)

    # Expressions

    def _evaluator(self) -> Callable[[ir.Expr], Value]:
        """Writes the expressions of one statement, and each shared subexpression only once."""
        known: dict[int, Value] = {}

        def value(expr: ir.Expr) -> Value:
            if id(expr) not in known:
                known[id(expr)] = self._expression(expr, value)
            return known[id(expr)]

        return value

    def _expression(self, e: ir.Expr, value: Callable[[ir.Expr], Value]) -> Value:
        arithmetic = self._arithmetic
        match e:
            case ir.Var() if e in self._variables:
                return self._variables[e].get()
            case ir.Var() | ir.Id():
                return self._values[e]
            case ir.Const():
                return arithmetic.constant(e.value, e.type)
            case ir.Binary(op="div", right=ir.Const(value=divisor)) if e.type.is_float:
                return arithmetic.divide_by_constant(value(e.left), divisor, e.type)
            case ir.Binary():
                return arithmetic.binary(e.op, value(e.left), value(e.right), e.type)
            case ir.Compare():
                return arithmetic.compare(e.op, value(e.left), value(e.right), e.left.type)
            case ir.Unary():
                return arithmetic.unary(e.op, value(e.value), e.type)
            case ir.Select():
                return value(e.condition).select(value(e.then), value(e.otherwise))
            case ir.Cast():
                return arithmetic.cast(value(e.value), e.value.type, e.type)
            case ir.Bitcast():
                return arithmetic.bitcast(value(e.value), e.type)
            case ir.Math(name) if name in ir.LIBRARY_MATH:
                write = functools.partial(self._routine, codegen.math_routine(name, e.type))
                return self.builder.subroutine(write, *map(value, e.args), key=name)
            case ir.Math():
                return arithmetic.math(e.name, [value(each) for each in e.args], e.type)
        raise UnsupportedError(f"Vulkan kernels cannot hold a {e.__class__.__name__}")

    def _routine(self, routine: codegen.Routine, *arguments: Value) -> Value:
        """Writes the body of a function of the math library, which has variables of its own."""
        outer = self._values, self._variables
        self._values, self._variables = dict(zip(routine.parameters, arguments, strict=True)), {}
        self._declare(routine.body, routine.parameters)
        self._block(routine.body)
        result = self._evaluator()(routine.result)
        self._values, self._variables = outer
        return result
