"""What keeps a long run alive, and lets it end tidily."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class StopRequest:
    """Notes Ctrl-C, SIGTERM and SIGHUP, so that the run can save between two steps."""

    def __init__(self) -> None:
        self.signal = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    earlier = signal.getsignal(number)
                    under_nohup = number == signal.SIGHUP and earlier == signal.SIG_IGN
                    if earlier is not None and not under_nohup:
                        signal.signal(number, self._note)
                        handlers.callback(signal.signal, number, earlier)
            yield

    def _note(self, number: int, _frame: object) -> None:
        # Only a second Ctrl-C is impatience: a closing terminal may well send SIGHUP twice.
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


@contextmanager
def stay_awake() -> Iterator[None]:
    """Keep a Mac from idle sleep. `-w` ends the assertion even if this process is killed."""
    program = shutil.which("caffeinate") if sys.platform == "darwin" else None
    if program is None:
        yield
        return
    with subprocess.Popen([program, "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL) as child:
        try:
            yield
        finally:
            child.terminate()
