"""Runs Python on AMD's real HIP runtime, over simulated GPUs. It sets the rig up if need be.

    python tests/hip/rig/run.py script.py
    python tests/hip/rig/run.py -m pytest tests/hip
    python tests/hip/rig/run.py -m halden check hip:1

The arguments are Python's own, and child processes inherit the rig. See README.md for settings.
"""

import os
import sys

from install import InstallError, install


def main():
    try:
        runtime, home = install()
    except InstallError as error:
        sys.exit(f"HIP rig: {error}")
    if len(sys.argv) == 1:
        return
    # The runtime needs a newer C++ library than the one that NumPy would load from the system.
    preload = [str(runtime / "lib" / "libstdc++.so.6"), os.environ.get("LD_PRELOAD", "")]
    environment = {
        # Code compiled here carries its source, and code compiled elsewhere does not.
        "HALDEN_CACHE_DIR": str(home / "cache" / "halden"),
        **os.environ,
        "ROCM_PATH": str(home),
        "LD_PRELOAD": " ".join(preload).strip(),
        "HIP_RIG": str(home),
        "HIP_RIG_RUNTIME": str(runtime),
    }
    # The tests start hundreds of processes, which should not each compile Python's sources.
    if environment.pop("PYTHONDONTWRITEBYTECODE", ""):
        environment["PYTHONPYCACHEPREFIX"] = str(home.parent / "python")
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
