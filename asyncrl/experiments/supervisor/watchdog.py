"""Stop an in-process run whose env does not return after Ctrl-C or SIGTERM."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from asyncrl.experiments.shared.signals import SECONDS_TO_STOP, Signals

_SECONDS_TO_UNWIND = 1


@contextlib.contextmanager
def watching(
    signals: Signals, heartbeat: Callable[[], int], save_and_exit: Callable[[], None]
) -> Iterator[None]:
    """If the block is stuck after a signal, have the signal's handler raise `Interrupted` in it.

    Python runs no handler while native code blocks, and an env may catch the exception. Then
    `save_and_exit` is called on another thread.
    """
    if not signals.handles(signal.SIGINT) and not signals.handles(signal.SIGTERM):
        yield
        return
    main, ended = threading.get_ident(), threading.Event()
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        while (received := reader.recv(1)) and not ended.is_set():
            if previous >= 0:  # An event loop, as in a notebook, listens there.
                with contextlib.suppress(OSError):
                    os.write(previous, received)
            if received[0] in (signal.SIGINT, signal.SIGTERM) and signals.handles(received[0]):
                end_if_stuck(received[0])

    def end_if_stuck(number: int) -> None:
        before = heartbeat()
        # With no `stop` and a heartbeat, the signal went to a process that the env forked.
        if ended.wait(SECONDS_TO_STOP) or not (signals.stop or heartbeat() == before):
            return
        signals.stop, signals.is_overdue = signals.stop or number, True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main, number)
        else:
            signal.raise_signal(number)
        if not ended.wait(_SECONDS_TO_UNWIND):
            save_and_exit()

    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    thread = threading.Thread(target=watch, name="asyncrl-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        signals.may_interrupt = False
        ended.set()
        signal.set_wakeup_fd(previous)
        writer.shutdown(socket.SHUT_WR)
        thread.join()
        reader.close()
        writer.close()
