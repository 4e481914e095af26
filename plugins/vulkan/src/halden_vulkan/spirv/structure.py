"""Checks the layout of somebody else's module: sections, functions, blocks and the use of ids.

A driver may assume that its input is valid, and several crash when it is not.
"""

from __future__ import annotations

import graphlib

import attrs

from halden_vulkan.spirv.parser import Instruction, Parsed, corrupt

_SECTIONS = (
    ("Capability",),
    ("Extension",),
    ("ExtInstImport",),
    ("MemoryModel",),
    ("EntryPoint",),
    ("ExecutionMode", "ExecutionModeId"),
    ("String", "Source", "SourceExtension", "SourceContinued"),
    ("Name", "MemberName"),
    ("ModuleProcessed",),
    ("Decorate", "MemberDecorate", "DecorateId", "DecorateString", "MemberDecorateString"),
)
_SECTION_OF = {name: index for index, names in enumerate(_SECTIONS) for name in names}
_DECLARATIONS = len(_SECTIONS)
#: These may stand among the declarations and in functions alike.
_ANYWHERE = {"Variable", "Undef", "Line", "NoLine", "ExtInst"}
_TERMINATORS = {"Branch", "BranchConditional", "Switch", "Return", "ReturnValue", "Unreachable"}
_AFTER_MERGE = {
    "LoopMerge": {"Branch", "BranchConditional"},
    "SelectionMerge": {"BranchConditional", "Switch"},
}


@attrs.define(eq=False)
class Function:
    header: Instruction
    parameters: list[Instruction] = attrs.field(factory=list)
    #: By label, in order. Each starts with its OpLabel and ends with a terminator.
    blocks: dict[int, list[Instruction]] = attrs.field(factory=dict)

    @property
    def body(self) -> list[Instruction]:
        return [each for block in self.blocks.values() for each in block]


def is_declaration(name: str) -> bool:
    return name.startswith(("Type", "Constant", "SpecConstant"))


def split_functions(parsed: Parsed) -> dict[int, Function]:
    """Checks the module's structure, and returns its functions by id."""
    for each in parsed.instructions:
        for used in (*each.ids, *[each.type] * bool(each.type)):
            if used not in parsed.definitions:
                raise each.fault(f"uses %{used}, which is not defined")
    start = _check_preamble(parsed)
    functions = _gather(parsed.instructions[start:])
    first_local = parsed.instructions[start].position if functions else 0
    for function in functions.values():
        _check_flow(parsed, function, first_local)
    _refuse_recursion(functions)
    return functions


def _check_preamble(parsed: Parsed) -> int:
    """Returns the index of the first function."""
    if sum(each.name == "MemoryModel" for each in parsed.instructions) != 1:
        raise corrupt("it must have one OpMemoryModel")
    section = 0
    forward: set[int] = set()
    for index, each in enumerate(parsed.instructions):
        if each.name == "Function":
            return index
        declares = is_declaration(each.name) or each.name in _ANYWHERE
        own = _DECLARATIONS if declares else _SECTION_OF.get(each.name, -1)
        if own < section:
            raise each.fault("is out of place")
        section = own
        if each.name == "TypeForwardPointer":
            forward.add(each.operands[0])
        elif declares and each.name != "ExtInst":
            for used in (*each.ids, *[each.type] * bool(each.type)):
                declared_ahead = used in forward and each.name != "TypePointer"
                if parsed.definitions[used].position >= each.position and not declared_ahead:
                    raise each.fault(f"uses %{used} before it is defined")
    return len(parsed.instructions)


def _gather(instructions: list[Instruction]) -> dict[int, Function]:
    functions: dict[int, Function] = {}
    function: Function | None = None
    block: list[Instruction] | None = None
    for each in instructions:
        name = each.name
        if name in {"Line", "NoLine"}:
            continue
        if function is None and name == "Function":
            function = functions[each.result] = Function(each)
        elif function is not None and block is None and name == "Label":
            block = function.blocks[each.result] = [each]
        elif function is not None and not function.blocks and name == "FunctionParameter":
            function.parameters.append(each)
        elif function is not None and function.blocks and block is None and name == "FunctionEnd":
            function = None
        elif function is not None and block is not None and _may_follow(function, block, name):
            block.append(each)
            if name in _TERMINATORS:
                block = None
        else:
            raise each.fault("is out of place")
    if function is not None:
        raise corrupt("its last function does not end")
    return functions


def _may_follow(function: Function, block: list[Instruction], name: str) -> bool:
    previous = block[-1].name
    if previous in _AFTER_MERGE:
        return name in _AFTER_MERGE[previous]
    if name == "Variable":
        return len(function.blocks) == 1 and previous in {"Label", "Variable", "ExtInst"}
    if name == "Phi":
        return previous in {"Label", "Phi"}
    framing = {"Function", "FunctionParameter", "FunctionEnd", "Label", "Switch"}
    return not (name in _SECTION_OF or is_declaration(name) or name in framing)


def _labels(instruction: Instruction) -> list[int]:
    """The operands that must be labels."""
    if instruction.name in {"Branch", "LoopMerge", "SelectionMerge"}:
        return instruction.ids
    if instruction.name in {"BranchConditional", "Switch"}:
        return instruction.ids[1:]
    return instruction.ids[1::2] if instruction.name == "Phi" else []


def _check_flow(parsed: Parsed, function: Function, first_local: int) -> None:
    blocks = function.blocks
    home = {each.result: label for label, block in blocks.items() for each in block}
    predecessors: dict[int, set[int]] = {label: set() for label in blocks}
    for label, block in blocks.items():
        for each in block:
            if not all(target in blocks for target in _labels(each)):
                raise each.fault("names something that is not a block of its function")
        for target in _labels(block[-1]):
            predecessors[target].add(label)
    if predecessors[next(iter(blocks))]:
        raise function.header.fault("has a branch to its first block")
    dominance = _Dominance(blocks, predecessors)
    _check_constructs(blocks, dominance)

    parameters = {each.result for each in function.parameters}
    for label, block in blocks.items():
        for each in block:
            if each.name == "Phi":
                if sorted(_labels(each)) != sorted(predecessors[label]):
                    raise each.fault("does not list the blocks that lead to it")
                uses = list(zip(each.ids[::2], _labels(each), strict=True))
            else:
                uses = [(used, label) for used in each.ids if used not in _labels(each)]
            for used, place in uses:
                definition = parsed.definitions[used]
                outside = definition.position < first_local or definition.name == "Function"
                if outside or used in parameters:
                    continue
                in_order = each.name == "Phi" or definition.position < each.position
                if not (used in home and in_order and dominance.holds(home[used], place)):
                    raise each.fault(f"uses %{used} where it has no value")


class _Dominance:
    """Which blocks every path to a block passes. SPIR-V lists those before the block."""

    def __init__(
        self, blocks: dict[int, list[Instruction]], predecessors: dict[int, set[int]]
    ) -> None:
        entry, *others = blocks
        reached, pending = {entry}, [entry]
        while pending:
            fresh = set(_labels(blocks[pending.pop()][-1])) - reached
            reached |= fresh
            pending += fresh
        self.reached = reached
        self._order = {label: index for index, label in enumerate(blocks)}
        #: For each reachable block, a bit for each of its dominators.
        self._masks = dict.fromkeys(reached, -1) | {entry: 1}
        changed = True
        while changed:
            changed = False
            for label in filter(reached.__contains__, others):
                mask = -1
                for each in predecessors[label] & reached:
                    mask &= self._masks[each]
                mask |= 1 << self._order[label]
                changed |= mask != self._masks[label]
                self._masks[label] = mask

    def holds(self, dominator: int, label: int) -> bool:
        """Vacuously true of a block that is never reached."""
        return bool(self._masks.get(label, -1) >> self._order[dominator] & 1)


def _check_constructs(blocks: dict[int, list[Instruction]], dominance: _Dominance) -> None:
    """The main rules of structured control flow."""
    merges = {label: block[-2] for label, block in blocks.items() if block[-2].name in _AFTER_MERGE}
    exits: set[int] = set()
    for label, merge in merges.items():
        ends = merge.ids
        if ends[0] in exits or ends[0] == label or len(set(ends)) < len(ends):
            raise merge.fault("shares its merge block")
        if not all(dominance.holds(label, end) for end in ends):
            raise merge.fault("names a block outside its construct")
        exits.add(ends[0])
    exits.update(merge.ids[-1] for merge in merges.values())
    for label in dominance.reached:
        terminator = blocks[label][-1]
        targets = set(_labels(terminator))
        for target in list(targets):
            if dominance.holds(target, label):
                loop = merges.get(target)
                if not (loop and loop.name == "LoopMerge" and dominance.holds(loop.ids[1], label)):
                    raise terminator.fault("goes back to a block that does not head its loop")
                targets.remove(target)
        if label not in merges and len(targets - exits) > 1:
            raise terminator.fault("branches with no merge instruction")


def _refuse_recursion(functions: dict[int, Function]) -> None:
    callees = {
        result: {each.operands[0] for each in function.body if each.name == "FunctionCall"}
        for result, function in functions.items()
    }
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError:
        raise corrupt("its functions call each other in a circle") from None
