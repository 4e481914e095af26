"""Splits any bytes into instructions by the grammar, or says why they are not SPIR-V."""

from __future__ import annotations

import array
import json
import struct
from typing import Any

import attrs

from halden.backend import InvalidExecutableError
from halden_vulkan.spirv import grammar
from halden_vulkan.spirv.linkage import HEADER_WORDS
from halden_vulkan.spirv.module import MAGIC

#: Checking takes a second or two for each megabyte. Real shaders are far smaller.
MAX_BYTES = 8 << 20
#: SPIR-V's own limit. Drivers allocate a table of this size.
MAX_BOUND = 4_194_303


@attrs.define(eq=False)
class Instruction:
    name: str
    #: Where it starts, in words.
    position: int
    #: The ids of its result and of the result's type, or zero.
    result: int = 0
    type: int = 0
    #: Ids and numbers as ints; strings and enum members as text; a mask as a tuple of text.
    operands: list[Any] = attrs.field(factory=list)
    kinds: list[str] = attrs.field(factory=list)

    @property
    def ids(self) -> list[int]:
        return [each for each, kind in zip(self.operands, self.kinds, strict=True) if kind == "id"]

    def fault(self, problem: str) -> InvalidExecutableError:
        return corrupt(f"Op{self.name} at byte {4 * self.position} {problem}")


@attrs.frozen
class Parsed:
    #: The module in the host's byte order.
    code: bytes
    version: tuple[int, int]
    instructions: list[Instruction]
    definitions: dict[int, Instruction]


def corrupt(problem: str) -> InvalidExecutableError:
    return InvalidExecutableError(f"the SPIR-V module is corrupt or truncated: {problem}")


def parse(data: bytes) -> Parsed:
    if data[:4] not in {MAGIC.to_bytes(4, "little"), MAGIC.to_bytes(4, "big")}:
        raise InvalidExecutableError(
            f"the binary starts with {data[:8]!r}, so it is not SPIR-V, which is the only format "
            "that a Vulkan device loads"
        )
    if len(data) > MAX_BYTES:
        raise InvalidExecutableError(
            f"the SPIR-V module has {len(data):,} bytes; the limit is {MAX_BYTES:,}"
        )
    if len(data) % 4 or len(data) < 4 * HEADER_WORDS:
        raise corrupt(f"{len(data)} bytes are not a header and whole words")
    words = array.array("I", data)
    if words[0] != MAGIC:
        words.byteswap()
    _, version, _, bound, schema = words[:HEADER_WORDS]
    if version & 0xFF0000FF or schema or not 0 < bound <= MAX_BOUND:
        raise corrupt("its header is invalid")

    parsed = Parsed(words.tobytes(), (version >> 16, version >> 8 & 0xFF), [], {})
    position = HEADER_WORDS
    while position < len(words):
        count, opcode = words[position] >> 16, words[position] & 0xFFFF
        if count == 0 or position + count > len(words):
            raise corrupt(f"the instruction at byte {4 * position} has {count} words")
        if opcode not in grammar.INSTRUCTIONS:
            raise InvalidExecutableError(
                f"the SPIR-V module has opcode {opcode} at byte {4 * position}, which is corrupt "
                "or has no use in a compute shader over buffers"
            )
        name, kinds = grammar.INSTRUCTIONS[opcode]
        instruction = Instruction(name, position)
        reader = _Reader(instruction, words[position + 1 : position + count], parsed, bound)
        reader.read(kinds)
        if not reader.done:
            raise instruction.fault("has too many operands")
        if instruction.result in parsed.definitions:
            raise instruction.fault(f"defines %{instruction.result} again")
        if instruction.result:
            parsed.definitions[instruction.result] = instruction
        parsed.instructions.append(instruction)
        position += count
    return parsed


class _Reader:
    """Reads the operands of one instruction."""

    def __init__(
        self, instruction: Instruction, words: array.array[int], parsed: Parsed, bound: int
    ) -> None:
        self._instruction = instruction
        self._words = words
        self._definitions = parsed.definitions
        self._bound = bound
        self._at = 0

    @property
    def done(self) -> bool:
        return self._at == len(self._words)

    def read(self, kinds: str) -> None:
        for kind in kinds.split():
            if kind[-1] not in "?*":
                self._operand(kind)
            while kind[-1] in "?*" and not self.done:
                for part in kind[:-1].split(","):
                    self._operand(part)
                if kind[-1] == "?":
                    break

    def _word(self) -> int:
        if self.done:
            raise self._instruction.fault("has too few operands")
        self._at += 1
        return self._words[self._at - 1]

    def _add(self, kind: str, value: Any) -> None:
        self._instruction.kinds.append(kind)
        self._instruction.operands.append(value)

    def _operand(self, kind: str) -> None:
        instruction = self._instruction
        if kind in {"id", "type", "result"}:
            word = self._word()
            if not 0 < word < self._bound:
                raise instruction.fault(f"names %{word}, but ids are below {self._bound}")
            if kind == "id":
                self._add(kind, word)
            else:
                setattr(instruction, kind, word)
        elif kind == "int":
            self._add(kind, self._word())
        elif kind == "number":
            self._add(kind, self._number())
        elif kind == "string":
            self._add(kind, self._string())
        elif kind == "opcode":
            name, kinds = grammar.INSTRUCTIONS.get(self._word(), ("", ""))
            if not kinds.startswith("type result id") or instruction.operands:
                raise instruction.fault("names no operation")
            self._add(kind, name)
            self.read(kinds.removeprefix("type result"))
        else:
            self._enum(kind)

    def _number(self) -> int:
        """A literal as wide as the result's type or, in a switch, as the selector's."""
        instruction, definitions = self._instruction, self._definitions
        typed = instruction if instruction.type else definitions.get(instruction.operands[0])
        declared = definitions.get(typed.type) if typed else None
        if declared is None or declared.name not in {"TypeInt", "TypeFloat"}:
            raise instruction.fault("has a number of no numeric type")
        return self._word() | (self._word() << 32 if declared.operands[0] > 32 else 0)

    def _string(self) -> str:
        data = self._words[self._at :].tobytes()
        end = data.find(b"\0")
        if end < 0:
            raise self._instruction.fault("has a string with no end")
        self._at += end // 4 + 1
        try:
            return data[:end].decode()
        except UnicodeDecodeError:
            raise self._instruction.fault("has a string that is not UTF-8") from None

    def _enum(self, kind: str) -> None:
        word, members = self._word(), grammar.ENUMS[kind]
        is_mask = kind in grammar.MASKS
        values = (
            [1 << bit for bit in range(word.bit_length()) if word >> bit & 1] if is_mask else [word]
        )
        if not all(value in members for value in values):
            raise self._instruction.fault(f"has the unknown {kind} {word}")
        names = tuple(members[value][0] for value in values)
        self._add(kind, names if is_mask else names[0])
        for value in values:
            self.read(members[value][1])


def disassemble(code: bytes) -> str:
    """The module as text, in the notation of Khronos' tools."""
    parsed = parse(code)
    lines = [f"; SPIR-V {parsed.version[0]}.{parsed.version[1]}"]
    for each in parsed.instructions:
        words = [f"%{each.result} =".rjust(8) if each.result else " " * 8, f"Op{each.name}"]
        words += [f"%{each.type}"] * bool(each.type)
        operands = list(each.operands)
        if each.name == "ExtInst":
            operands[1] = grammar.GLSL.get(operands[1], (operands[1],))[0]
        elif (
            each.name == "Constant"
            and (declared := parsed.definitions[each.type]).name == "TypeFloat"
        ):
            width = declared.operands[0]
            raw = operands[0].to_bytes(8, "little")
            (operands[0],) = struct.unpack_from({16: "<e", 32: "<f", 64: "<d"}[width], raw)
        words += map(_operand_text, each.kinds, operands)
        lines.append(" ".join(words))
    return "\n".join(lines) + "\n"


def _operand_text(kind: str, value: Any) -> str:
    if kind in grammar.MASKS:
        return "|".join(value) or "None"
    return f"%{value}" if kind == "id" else json.dumps(value) if kind == "string" else str(value)
