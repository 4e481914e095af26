"""What the runtime tells a trace that is being recorded."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from halden.runtime.semaphore import Semaphore
    from halden.runtime.track import Track


class Tracer(Protocol):
    def on_device(self, track: Track, label: object) -> AbstractContextManager[None]:
        """Brackets the issue of work to a lane, under the scheduler lock."""

    def on_host(self, label: object, track: Track | None = None) -> AbstractContextManager[None]:
        """Brackets work that the calling thread does itself."""

    def signal(self, track: Track, semaphore: Semaphore, value: int) -> None: ...

    def wait(self, track: Track, semaphore: Semaphore, value: int) -> None: ...
