"""Installs programs that the tests need from conda-forge. Repeating it is quick."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path


class InstallError(Exception):
    """A package cannot be installed here. The message says why."""


def cache_directory(name):
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / name


def install(package, prefix):
    """Puts `package`, such as "name=1.2", in the folder `prefix`. Processes may race to do so."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / "complete").exists():
            return
        micromamba = shutil.which("micromamba")
        if micromamba is None:
            raise InstallError(
                f"micromamba is needed to install {package} from conda-forge; "
                "install it and put it on PATH"
            )
        print(f"installing {package} in {prefix}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        channel = "--override-channels", "--channel", "conda-forge"
        command = micromamba, "create", "--yes", "--prefix", prefix, *channel, package
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise InstallError(
                f"micromamba could not install {package}:\n{done.stdout}{done.stderr}"
            )
        (prefix / "complete").touch()
