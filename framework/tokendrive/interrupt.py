"""Signals only raise a flag, which training reads between steps. It imports nothing heavy, so it can come first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokendrive_data.errors import UserError

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_received = 0


class Interrupted(UserError):
    """The work stopped early at a signal, and lost nothing."""


def received() -> int:
    """The number of the signal that asked us to stop, or 0."""
    return _received


def _note(number: int, _: Any) -> None:
    global _received
    _received = number


def listen() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            signal.signal(number, _note)


@contextmanager
def listening() -> Iterator[None]:
    global _received
    before = {number: signal.getsignal(number) for number in SIGNALS}
    listen()
    try:
        yield
    finally:
        _received = 0
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler)
