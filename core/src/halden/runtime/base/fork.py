"""What happens around a fork. Windows has none, and lacks the hooks too."""

import os
from collections.abc import Callable
from typing import Any

_CAN_FORK = hasattr(os, "register_at_fork")


def in_child(action: Callable[[], object]) -> None:
    """Has each forked child run `action`, after those that were given earlier."""
    if _CAN_FORK:
        os.register_at_fork(after_in_child=action)


def renew_in_child(lock: Any, wait: bool = False) -> None:
    """Frees a lock in each forked child. With `wait`, a fork first waits until it has the lock."""
    if _CAN_FORK:
        in_child(lock._at_fork_reinit)
        if wait:
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)


def in_parent(before: Callable[[], object], after: Callable[[], object]) -> None:
    """Brackets each fork, outside the actions and locks that were given earlier."""
    if _CAN_FORK:
        os.register_at_fork(before=before, after_in_parent=after)
