"""The parent of a process that runs a user's code. It ends that process, and all that the code has started."""

import ctypes
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

END_SIGNAL = signal.SIGUSR2
"""The signal with which a rank tells a supervisor to end its processes."""
PR_SET_CHILD_SUBREAPER = 36
"""The `prctl` option with which a process adopts its orphaned descendants, even those in another session."""


def fork_under_supervisor(rank: Connection) -> None:
    """Fork, and return only in the child. The parent becomes its supervisor, and closes its own copy of `rank`.

    The supervisor kills all its descendants once the child has died, `END_SIGNAL` has arrived, or standard input has
    closed, which happens when the rank dies. It runs none of the user's code, so nothing that the code does blocks it.
    """
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, [END_SIGNAL])
    if child := os.fork():
        rank.close()
        _supervise(psutil.Process(child))
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [END_SIGNAL])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _supervise(child: psutil.Process) -> None:
    def kill_when_input_closes() -> None:
        os.read(0, 1)
        _kill(child)

    threading.Thread(target=kill_when_input_closes, daemon=True).start()
    signal.signal(END_SIGNAL, lambda *_: _kill(child))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [END_SIGNAL])
    while os.wait()[0] != child.pid:
        pass
    # The children of each process that is killed are adopted, and so are found in the next round.
    while killed := list(filter(_kill, psutil.Process().children())):
        for each in killed:
            os.waitpid(each.pid, 0)


def _kill(process: psutil.Process) -> bool:
    """Kill a process. Return False if it is gone, or belongs to another user."""
    with suppress(psutil.Error):
        process.kill()
        return True
    return False
