"""Signatures as text, such as `saxpy(float32[:], float32[:], float, rank=1)`. None is executed."""

import ast
import inspect
import reprlib

from halden.compiler import dtypes
from halden.compiler.arguments import (
    Argument,
    ConstantType,
    NumberType,
    RecordType,
    RefusedType,
    Signature,
    TupleType,
    UnitArrayType,
    leaves,
)
from halden.compiler.signature import MAX_RANK, ArgumentType, ArrayType, ScalarType, Type
from halden.runtime.commands import arguments

_ELEMENTS = {kind.value: kind for kind in Type}
_WEAK = {"bool": Type.BOOL, "int": Type.I64, "float": Type.F64}
_SCALARS = {
    **{name: ScalarType(kind) for name, kind in _ELEMENTS.items()},
    "bool_": ScalarType(Type.BOOL),
    **{name: ScalarType(kind, weak=True) for name, kind in _WEAK.items()},
}
_SCALAR_NAMES = {kind: name for name, kind in _SCALARS.items()}
#: Types that a kernel takes from its source, but that the format cannot hold.
_UNHELD = {"complex", "complex64", "complex128", "bfloat16", "void", "str", "tuple"}
_MAX_CHARACTERS = 10_000
_PARSING_ERRORS = SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError


def check_plain(name: str, parameters: inspect.Signature, signature: Signature) -> None:
    """Refuses, by the parameter's name, what a bundle cannot hold."""
    kinds = iter(signature.arguments)
    for parameter in parameters.parameters.values():
        found = _unheld(next(kinds, None))
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found = f"is {parameter.replace(annotation=parameter.empty)}"
        if found:
            raise TypeError(
                f"{name}: argument {parameter.name!r} {found}, but a bundle's kernel takes only "
                "aligned arrays of bools, integers and floats, and such numbers; give each part "
                "a parameter of its own, or call the kernel from its source"
            )


def _unheld(kind: Argument | None) -> str:
    match kind:
        case UnitArrayType(dtype):
            return f"is an {'unaligned ' * (dtype in dtypes.PLAIN)}array of {dtype}"
        case NumberType(dtype, weak):
            return f"is a {'complex' if weak else dtype}"
        case TupleType(cls=cls) | RecordType(cls=cls):
            return f"is a {cls.__name__}"
        case ConstantType(value=value):
            return f"is the constant {reprlib.repr(value)}"
        case RefusedType(reason):
            return reason
    return ""


def plain_types(signature: Signature) -> list[ArgumentType]:
    """For a signature that has passed `check_plain`."""
    return [leaf for kind in signature.arguments for leaf in leaves(kind)]


def format_type(kind: ArgumentType) -> str:
    if isinstance(kind, ScalarType):
        return _SCALAR_NAMES.get(kind, kind.type.value)
    array = f"{kind.type.value}[{', '.join(':' * kind.ndim) or '()'}]"
    return {"c": array, "rows": f"rows({array})", "any": f"strided({array})"}[kind.layout]


def format_signature(name: str, signature: Signature) -> str:
    size = signature.group_size
    launch = f"rank={signature.rank}" if size is None else f"group_size={size}"
    return f"{name}({', '.join([*map(format_type, plain_types(signature)), launch])})"


def parse_signature(text: str) -> tuple[str, Signature]:
    """Undoes `format_signature`. Without a launch, the kernel is for `over=` with one axis."""
    try:
        if len(text) > _MAX_CHARACTERS:
            raise ValueError(f"the limit is {_MAX_CHARACTERS} characters")
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Call(ast.Name(name), kinds, keywords):
                return name, Signature(tuple(map(_parse_type, kinds)), *_parse_launch(keywords))
        raise ValueError("write one like 'saxpy(float32[:], float32[:], float)'")
    except _PARSING_ERRORS as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        shown = text if len(text) < 200 else reprlib.repr(text)
        raise ValueError(f"{shown!r} is not a signature: {reason}") from None


def _parse_type(node: ast.expr) -> Argument:
    match node:
        case ast.Name(name) | ast.Subscript(ast.Name(name)) if name in _UNHELD:
            return RefusedType(f"is {ast.unparse(node)}")
        case ast.Tuple() | ast.Constant(None | str()):
            return RefusedType(f"is {ast.unparse(node)}")
        case ast.Name(name) if name in _SCALARS:
            return _SCALARS[name]
        case ast.Subscript(ast.Name(name), index) if name in _ELEMENTS:
            axes = index.elts if isinstance(index, ast.Tuple) else [index]
            if len(axes) > MAX_RANK:
                raise ValueError(f"an array has {len(axes)} axes, and the limit is {MAX_RANK}")
            if all(ast.unparse(axis) == ":" for axis in axes):
                return ArrayType(_ELEMENTS[name], len(axes))
        case ast.Call(ast.Name("rows" | "strided" as layout), [inner], []):
            array = _parse_type(inner)
            if isinstance(array, RefusedType):
                return array
            if isinstance(array, ArrayType):
                # With no stride left open, the layout is the contiguous one.
                if array.ndim <= (layout == "rows"):
                    return array
                return ArrayType(array.type, array.ndim, "rows" if layout == "rows" else "any")
    raise ValueError(
        f"{ast.unparse(node)} is not a type; use one like float32[:, :], strided(int8[:]), "
        "rows(float64[:, :]), uint32, int or float"
    )


def _parse_launch(keywords: list[ast.keyword]) -> tuple[int, tuple[int, ...] | None]:
    match keywords:
        case []:
            return 1, None
        case [ast.keyword("rank", ast.Constant(int(rank)))] if 1 <= rank <= MAX_RANK:
            return int(rank), None
        case [ast.keyword("group_size", value)]:
            given = ast.literal_eval(value)
            shape, size = arguments.launch_shape("the launch", None, given, given)
            return len(shape), size
    raise ValueError(f"end it with rank=N, from 1 to {MAX_RANK}, or with group_size=SHAPE")
