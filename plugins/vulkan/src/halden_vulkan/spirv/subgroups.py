"""Subgroup operations. Vulkan's reductions cover just the lanes that exist, as the IR's do."""

from halden.backend import Type
from halden_vulkan.spirv.builder import Builder, Value
from halden_vulkan.spirv.module import ENUMS


def _scope(builder: Builder, kind: str = "") -> int:
    builder.module.capabilities.update(("GroupNonUniform", f"GroupNonUniform{kind}"))
    return builder.enum("Scope", "Subgroup")


def built_in(builder: Builder, name: str) -> Value:
    _scope(builder)
    return builder.built_in(name)


def shuffle(value: Value, lane: Value) -> Value:
    builder = value.builder
    source = lane.to(Type.U32) & built_in(builder, "SubgroupSize") - 1

    def move(word: Value) -> Value:
        scope = _scope(builder, "Shuffle")
        return builder.value("GroupNonUniformShuffle", Type.U32, scope, word.id, source.id)

    if value.type.bits == 32:
        return move(value.bits_as(Type.U32)).bits_as(value.type)
    low, high = value.bits_as(Type.U64).halves()
    return _join(move(low), move(high)).bits_as(value.type)


def ballot(condition: Value) -> Value:
    builder = condition.builder
    vector = builder.module.vector(Type.U32, 4)
    votes = builder.result("GroupNonUniformBallot", vector, _scope(builder, "Ballot"), condition.id)
    return _join(*(builder.value("CompositeExtract", Type.U32, votes, word) for word in (0, 1)))


def _join(low: Value, high: Value) -> Value:
    return high.to(Type.U64) << 32 | low.to(Type.U64)


def reduce(op: str, value: Value) -> Value:
    builder, kind = value.builder, value.type
    integers = "I" if op == "add" else "S" if kind.is_signed else "U"
    name = f"GroupNonUniform{'F' if kind.is_float else integers}{op.title()}"
    whole = ENUMS["GroupOperation"]["Reduce"]
    result = builder.value(name, kind, _scope(builder, "Arithmetic"), whole, value.id)
    if op == "add" or not kind.is_float:
        return result
    # Vulkan's minimum and maximum pass over a nan.
    is_nan = builder.value("IsNan", Type.BOOL, value.id)
    any_nan = builder.value("GroupNonUniformAny", Type.BOOL, _scope(builder, "Vote"), is_nan.id)
    return any_nan.select(result.like(float("nan")), result)
