"""Turns a bundle into kernels for one device."""

import functools

from halden.compiler.arguments import Signature
from halden.compiler.signature import ArgumentType, ArrayType, Type
from halden.errors import HalError, InvalidExecutableError, UnsupportedError
from halden.records import Feature
from halden.runtime.api.bundle import layout
from halden.runtime.api.bundle.layout import ExportedKernel, Overload, Target
from halden.runtime.api.bundle.notation import check_plain, format_signature, plain_types
from halden.runtime.api.kernel import Kernel
from halden.runtime.base.device_state import DeviceState
from halden.runtime.commands.compiling import check_fits
from halden.runtime.commands.describing import Description
from halden.runtime.commands.executable import Executable
from halden.runtime.commands.variant import Variant, Variants

#: Each is a special case of those after it.
_LAYOUTS = ("c", "rows", "any")
_Targets = tuple[Target, ...]


def load(device: DeviceState, data: bytes) -> Executable:
    bundle = layout.read(data)
    _best_target(device, bundle.targets)
    kernels = {}
    for name, each in bundle.kernels.items():
        pick = functools.partial(_load_variant, name, each, bundle.targets)
        variants = Variants(name, list(each.parameters.parameters), pick)
        kernels[name] = Kernel(each.parameters, variants)
    return Executable(kernels)


def _load_variant(
    name: str, kernel: ExportedKernel, targets: _Targets, device: DeviceState, call: Description
) -> Variant:
    """What a bundle's kernel does at the first use of a signature, instead of compiling."""
    check_plain(name, kernel.parameters, call.signature)
    overload = _best_overload(name, kernel.overloads, call.signature)
    number = _best_target(device, targets)
    info = overload.info.without_float64() if overload.emulates_float64[number] else overload.info
    if Feature.FLOAT64 in info.features - device.info.features:
        raise UnsupportedError(
            f"the kernel {info.name!r} needs 'float64', which {device.uri} lacks; compile the "
            f"bundle on this machine with --target {device.driver.name}, and use np.float32 in "
            "place of any np.float64, whose line a call of the kernel from its source shows"
        )
    check_fits(device, info)
    try:
        return Variant(device, info, overload.modules[number])
    except HalError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # A backend trusts the notes that it wrote, but these came from a file.
        raise InvalidExecutableError(
            f"{name}: its module for {targets[number]} is corrupt: {error!r}"
        ) from error


def _best_overload(name: str, overloads: tuple[Overload, ...], given: Signature) -> Overload:
    """The first of those that need the fewest conversions."""
    fitting = []
    for overload in overloads:
        wanted = overload.signature
        costs = list(map(_conversions, plain_types(given), plain_types(wanted)))
        if (given.rank, given.group_size) == (wanted.rank, wanted.group_size) and None not in costs:
            fitting.append((sum(filter(None, costs)), overload))
    if not fitting:
        held = "".join(f"\n  {format_signature(name, each.signature)}" for each in overloads)
        raise TypeError(
            f"the bundle has no {format_signature(name, given)}; add that to "
            f"`halden compile`, or call one of:{held}"
        )
    return min(fitting, key=lambda pair: pair[0])[1]


def _conversions(given: ArgumentType, wanted: ArgumentType) -> int | None:
    """How far an argument is from a parameter's type, or None if it does not fit."""
    if given == wanted:
        return 0
    if isinstance(given, ArrayType) and isinstance(wanted, ArrayType):
        steps = _LAYOUTS.index(wanted.layout) - _LAYOUTS.index(given.layout)
        alike = (given.type, given.ndim) == (wanted.type, wanted.ndim)
        return steps if alike and steps > 0 else None
    if isinstance(given, ArrayType) or isinstance(wanted, ArrayType):
        return None
    if Type.BOOL in (given.type, wanted.type):
        return 1 if given.type is wanted.type else None
    if wanted.type.is_float and (given.weak or wanted.weak):
        return 1 if given.type.is_float else 2
    # Only a Python int has its range checked at each launch.
    return 1 if wanted.weak and given.type.is_integer else None


def _best_target(device: DeviceState, targets: _Targets) -> int:
    driver = device.driver
    version = driver.require().binary_version
    ranks = {
        number: rank
        for number, target in enumerate(targets)
        if target.driver == driver.name and (rank := device.native.runs(target.name))
    }
    if not ranks:
        raise InvalidExecutableError(
            f"the bundle has no code that {device.uri} runs, only for "
            f"{', '.join(map(str, targets))}; compile it with "
            f"--target {driver.name}:{device.info.target}"
        )
    current = [number for number in ranks if targets[number].binary_version == version]
    if not current:
        target = targets[next(iter(ranks))]
        raise InvalidExecutableError(
            f"the bundle's code for {target} has binary version {target.binary_version}, and "
            f"{driver.distribution} {driver.version} loads version {version}; compile it again"
        )
    return max(current, key=ranks.__getitem__)
