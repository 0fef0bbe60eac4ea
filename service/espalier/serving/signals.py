"""The signals that stop a process."""

import signal
import threading

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def stop_signal() -> threading.Event:
    """An event that SIGTERM or SIGINT sets. Call it on the main thread."""
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    return stop
