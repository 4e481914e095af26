"""A build backend: hatchling, plus telling pip where this repository's other packages are.

halden's names are not registered, so pip must not look for them on an index. Each pyproject.toml
pins its siblings to a version that public indexes refuse, and uv finds them as a workspace. pip
knows no workspaces, but it asks for metadata before it builds, which release tools do not. That
request is answered with the place of each sibling, while released wheels keep the plain pins.
"""

import base64
import hashlib
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import hatchling.build
from hatchling.build import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, Any] | None

_ROOT = Path(__file__).resolve().parent.parent
_SIBLING_PIN = re.compile(r"(?m)^Requires-Dist: halden-(?P<part>\w+)==[^\s;]+(?P<marker>;.*)?$")
_PIP_TEMPORARY = re.compile(r"pip-(req-build|install|wheel|download|lock)-\w+")


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    # An unpacked sdist has no siblings beside it.
    locate = not Path("PKG-INFO").exists()
    return _prepare(hatchling.build.build_wheel, metadata_directory, config_settings, locate)


def prepare_metadata_for_build_editable(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    # An editable plugin keeps its pin, which `-e core` satisfies and a path would contradict.
    return _prepare(hatchling.build.build_editable, metadata_directory, config_settings, _at_root())


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    name = hatchling.build.build_wheel(wheel_directory, config_settings)
    _amend(Path(wheel_directory, name), _promised(metadata_directory))
    return name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    name = hatchling.build.build_editable(wheel_directory, config_settings)
    files = _promised(metadata_directory)
    if _at_root():
        # pip installs copies of an editable package's dependencies, so put the sources first.
        sources = [str(path) for path in (_ROOT / "core/src", *_ROOT.glob("plugins/*/src"))]
        files["halden_sources.pth"] = f"import sys; sys.path[:0] = {sources!a}\n".encode()
    _amend(Path(wheel_directory, name), files)
    return name


def _at_root() -> bool:
    return Path.cwd().resolve() == _ROOT


def _prepare(
    build: Callable[[str, Settings], str], directory: str, settings: Settings, locate: bool
) -> str:
    """Unpacks a built wheel's metadata, since hatchling hides its own hooks for this from pip."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(Path(scratch, build(scratch, settings))) as wheel,
    ):
        dist_info = _record_name(wheel).removesuffix("/RECORD")
        wheel.extractall(directory, [n for n in wheel.namelist() if n.startswith(f"{dist_info}/")])
    if locate:
        metadata = Path(directory, dist_info, "METADATA")
        metadata.write_bytes(_SIBLING_PIN.sub(_located, metadata.read_text("utf-8")).encode())
    return dist_info


def _located(pin: re.Match[str]) -> str:
    folder = "core" if pin["part"] == "core" else f"plugins/{pin['part']}"
    commit = _cloned_commit()
    url = f"{commit}#subdirectory={folder}" if commit else (_ROOT / folder).as_uri()
    return f"Requires-Dist: halden-{pin['part']} @ {url} {pin['marker'] or ''}".rstrip()


def _cloned_commit() -> str | None:
    """The URL of this commit, if this is a clone that pip made and is about to delete."""
    temporary = any(_PIP_TEMPORARY.fullmatch(name) for name in _ROOT.parts[-2:])
    if not (temporary and (_ROOT / ".git").exists()):
        return None
    origin, commit = (
        subprocess.check_output(["git", *query], cwd=_ROOT, text=True).strip()
        for query in (["config", "remote.origin.url"], ["rev-parse", "HEAD"])
    )
    url = urlsplit(origin)
    if url.scheme in ("http", "https"):
        # The URL ends up in the installed metadata, where a token must not.
        url = url._replace(netloc=url.netloc.rpartition("@")[2])
    elif url.scheme == "file":
        # pip 23 cannot parse a requirement whose URL has no host.
        url = url._replace(netloc=url.netloc or "localhost")
    return f"git+{url.geturl()}@{commit}"


def _promised(metadata_directory: str | None) -> dict[str, bytes]:
    """A wheel must hold the metadata given earlier: pip may cache it and resolve from it."""
    if metadata_directory is None:
        return {}
    dist_info = Path(metadata_directory)
    return {f"{dist_info.name}/METADATA": (dist_info / "METADATA").read_bytes()}


def _record_name(wheel: zipfile.ZipFile) -> str:
    return next(name for name in wheel.namelist() if name.endswith(".dist-info/RECORD"))


def _amend(path: Path, changes: Mapping[str, bytes]) -> None:
    """Adds or replaces files of a wheel, and lists them in its record."""
    if not changes:
        return
    with zipfile.ZipFile(path) as wheel:
        record = _record_name(wheel)
        files = {name: wheel.read(name) for name in wheel.namelist() if name != record}
    files.update(changes)
    rows = []
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        rows.append(f"{name},sha256={digest},{len(data)}\n")
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
