"""`exit_with_work.py SEED` queues work and exits. `many COUNT FRESH` does that in COUNT children.

The first FRESH children are new interpreters. The others are forked before HIP is started, which
spares them only the imports. Each starts HIP itself, and ends through Python's and C's exit.
"""

import ctypes
import gc
import importlib
import os
import random
import signal
import sys
import threading

import numpy as np

import halden as hal

#: What must outlive `main`, and be torn down with the module.
survivors = []


@hal.kernel
def churn(x, rounds):
    i = hal.global_id(0)
    for _ in range(rounds):
        x[i] = x[i] * 3 + 1


def queue_work(rng):
    device = hal.device(f"hip:{rng.randrange(2)}")
    with hal.use(device):
        x = hal.array(np.arange(4096, dtype="int32"))
        churn(x, 1, over=4096)
        commands = device.command_buffer()
        commands.launch(churn, x, rng.choice((1, 30)), over=4096)
        commands.fill(x[:100], 0)
        commands.finish()
        pinned = device.allocator.allocate(x.buffer.nbytes, memory="pinned")
        for queue in (hal.queue(), device.queue(priority="high")):
            queue.submit(commands)
            queue.copy(pinned, x.buffer)
            queue.signal(hal.Semaphore(), 1)
        if rng.random() < 0.3:
            hal.queue().call(int)
        churn(x, rng.choice((1, 300)), over=4096)
        if rng.random() < 0.3:
            device.backend.free(device.backend.allocate(4096))
        if rng.random() < 0.3:
            hal.queue().wait(hal.Semaphore(), 1)
            churn(x, 1, over=4096)
    if rng.random() < 0.5:
        survivors.extend([x, commands, pinned])


def main(seed):
    os.environ["HIP_RIG_DELAY_SEED"] = str(seed + 1)
    rng = random.Random(seed)
    if seed % 3:
        queue_work(rng)
    else:
        thread = threading.Thread(target=queue_work, args=(rng,))
        thread.start()
        thread.join()
    sys.exit(seed % 4)


def many(count, fresh):
    for name in ("rocm.bindings.hip", "rocm.bindings.hiprtc", "halden_hip.device"):
        importlib.import_module(name)
    hal.devices("cpu")  # Reads the installed plugins, and touches no other driver.
    ctypes.CDLL(f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so.6")
    gc.freeze()  # Otherwise each child's collector would copy every inherited page.
    for seed in range(count):
        if os.fork() == 0:
            signal.alarm(60)
            if seed < fresh:
                os.execv(sys.executable, [sys.executable, __file__, str(seed)])
            main(seed)
        code = os.waitstatus_to_exitcode(os.wait()[1])
        if code != seed % 4:
            sys.exit(f"the child with seed {seed} ended with {code}")
    print(f"{count} clean exits")


if sys.argv[1] == "many":
    many(int(sys.argv[2]), int(sys.argv[3]))
else:
    main(int(sys.argv[1]))
