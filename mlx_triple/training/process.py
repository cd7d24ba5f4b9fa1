"""The process that a run lives in: its signals, the machine's sleep, and its peers under `mlx.launch`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map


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


class Peers:
    """The first process owns the run folder, and tells the others what is in it.

    Every method is collective: all processes call it, in the same order. Alone, each is free.
    """

    def __init__(self) -> None:
        self.group = mx.distributed.init()
        self.rank, self.size = self.group.rank(), self.group.size()
        self.leads = self.rank == 0

    def arrays_of_lead(self, tree: Any) -> Any:
        """The first process's arrays, in place of this one's of the same shapes."""
        if self.size == 1:
            return tree
        own = tree if self.leads else tree_map(mx.zeros_like, tree)
        shared = tree_map(lambda array: mx.distributed.all_sum(array, group=self.group), own)
        mx.eval(shared)
        return shared

    def value_of_lead(self, value: Any) -> Any:
        """The first process's `value`, which JSON must be able to hold."""
        if self.size == 1:
            return value
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        length = int(self.arrays_of_lead(mx.array([len(text)])).item())
        return json.loads(np.array(self.arrays_of_lead(mx.array(np.resize(text, length)))).tobytes())

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        return int(mx.distributed.all_gather(mx.array([number]), group=self.group).max())
