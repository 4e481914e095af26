"""Opens a vendor's shared library, and says what was tried when that fails.

Nothing is remembered between calls, so a driver that is installed later is found.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from halden.errors import DriverUnavailableError

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    """The start of the dynamic linker's record of a loaded object."""

    _fields_ = (("base", ctypes.c_void_p), ("name", ctypes.c_char_p))


class Library:
    """An open shared library. Its functions release the GIL while they run."""

    def __init__(self, title: str, handle: ctypes.CDLL, cure: str = "") -> None:
        self.title = title
        self.handle = handle
        #: The file that the dynamic linker chose, with links resolved.
        self.path = _path_of(handle)
        self._cure = cure

    def has(self, symbol: str) -> bool:
        """Whether the library exports `symbol`. A backend turns a feature off if not."""
        try:
            self.handle[symbol]
        except AttributeError:
            return False
        return True

    def require(self, *symbols: str) -> None:
        """Raises `DriverUnavailableError`, naming each of `symbols` that is missing."""
        missing = [symbol for symbol in symbols if not self.has(symbol)]
        if missing:
            raise self._too_old(", ".join(missing))

    def function(
        self, *symbols: str, result: Any = ctypes.c_int, arguments: Sequence[Any] | None = None
    ) -> Any:
        """The first of `symbols` that exists, so list the newest version of a function first.

        Each call gives a new object, so that one caller's types never change another's. Without
        `arguments`, ctypes passes a bare Python int as 32 bits.
        """
        for symbol in symbols:
            if self.has(symbol):
                function = self.handle[symbol]
                function.restype = result
                if arguments is not None:
                    function.argtypes = tuple(arguments)
                return function
        raise self._too_old(" or ".join(symbols))

    def _too_old(self, missing: str) -> DriverUnavailableError:
        reason = f"{self.title} at {self.path} does not export {missing}"
        return DriverUnavailableError(f"{reason}; {self._cure or 'install a newer version'}")


def load_library(
    title: str,
    names: Sequence[str],
    *,
    cure: str,
    directories: Iterable[str | os.PathLike[str]] = (),
) -> Library:
    """Opens one of `names`: already loaded, else in `directories`, else on the linker's path.

    List versioned names such as "libcuda.so.1" first: the bare name comes only with development
    packages, and is sometimes a stub. The library's symbols stay private to it.
    """
    # A second copy of a driver would know nothing of the first one's memory and streams.
    if hasattr(os, "RTLD_NOLOAD"):
        for name in names:
            with contextlib.suppress(OSError):
                return Library(title, ctypes.CDLL(name, mode=os.RTLD_NOLOAD), cure)
    places = [str(Path(folder, name).absolute()) for folder in directories for name in names]
    faults = []
    for candidate in [*places, *names]:
        try:
            return Library(title, ctypes.CDLL(candidate, mode=ctypes.RTLD_LOCAL), cure)
        except OSError as error:
            # A library that is there but lacks a dependency is worth more words than an absent one.
            if not _is_absent(candidate, error):
                faults.append(str(error))
    if faults:
        raise DriverUnavailableError(f"{title} could not be loaded ({'; '.join(faults)}); {cure}")
    tried = ", ".join([*places, *names])
    raise DriverUnavailableError(f"{title} was not found (tried {tried}); {cure}")


def _is_absent(name: str, error: OSError) -> bool:
    """As Windows, Linux and macOS say that. Windows says the same of a missing dependency."""
    text = str(error)
    return (
        isinstance(error, FileNotFoundError)
        or text.startswith(f"{name}: cannot open shared object file: No such")
        or ("(no such file)" in text and "Library not loaded" not in text)
    )


def _path_of(handle: ctypes.CDLL) -> str:
    try:
        dlinfo = ctypes.CDLL(None)["dlinfo"]
    except (AttributeError, OSError, TypeError):
        return str(handle._name)
    record = ctypes.POINTER(_LinkMap)()
    if dlinfo(ctypes.c_void_p(handle._handle), _RTLD_DI_LINKMAP, ctypes.byref(record)) != 0:
        return str(handle._name)
    return os.path.realpath(os.fsdecode(record.contents.name))
