"""Processes that run a user's functions, so that one that hangs can be ended."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from megalign.platform.user_code.supervisor import END_SIGNAL

END_SECONDS = 10
"""How long a supervisor has to end its processes."""
START_SECONDS = 600
"""The time limit for loading the user's code."""
GRACE_SECONDS = 1
"""How long after its time limit an async call has to report that it was cancelled, before its process is killed."""

Reply = dict[str, Any]
"""A process's JSON reply. It has the key `error` if the call failed."""


def _timeout_message(seconds: float, key: str) -> str:
    return f"gave no answer in {seconds:g} s ({key})"


class FunctionProcess:
    """A process that runs `python -m module argument`, and answers JSON requests on a socket."""

    def __init__(self, module: str, argument: str) -> None:
        self.connection, child_end = Pipe()
        self.kill_lock, self.send_lock = threading.Lock(), threading.Lock()
        self.has_greeted = False
        self.replies: dict[int, Future[Reply | None]] = {}
        """The replies that overlapping calls are waiting for, by their ids."""
        self.reader = threading.Thread(target=self._read_replies, daemon=True)
        command = [sys.executable, "-u", "-m", module, argument, str(child_end.fileno())]
        with child_end:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[child_end.fileno()], start_new_session=True
            )

    def request_reply(self, request: object, seconds: float, key: str) -> Reply:
        """Send a request and return the reply. With None, only wait for the greeting that follows loading.

        After a timeout or a crash, kill the process and return an error. `key` names the time limit in that error.
        """
        try:
            if request is not None:
                self.connection.send_bytes(json.dumps(request).encode())
            if self.connection.poll(seconds):
                return json.loads(self.connection.recv_bytes())
            failure = _timeout_message(seconds, key)
        except (EOFError, OSError):
            failure = "crashed its process"
        self.kill()
        return {"error": failure}

    def request_among_others(self, request: dict[str, Any], call_id: int, seconds: float) -> Reply | None:
        """Send a request while others are under way. Return its reply, or None if the process has died or hangs."""
        try:
            return self.send(request | {"timeout": seconds}, call_id).result(seconds + GRACE_SECONDS)
        except OSError:  # This includes `TimeoutError`.
            self.kill()
            return None

    def send(self, request: dict[str, Any], call_id: int) -> Future[Reply | None]:
        """Send a request to an async service, and return the future of its reply.

        That reply is None if the process dies meanwhile. If it is dead already, this raises `OSError`.
        """
        reply = self.replies[call_id] = Future()
        with self.send_lock:
            if self.reader.ident is None:
                self.reader.start()
            self.connection.send_bytes(json.dumps(request | {"id": call_id}).encode())
        return reply

    @property
    def is_alive(self) -> bool:
        return self.process.returncode is None

    def _read_replies(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                reply = json.loads(self.connection.recv_bytes())
                self.replies.pop(reply["id"]).set_result(reply)
        self.kill()
        for waiting in list(self.replies.values()):
            waiting.set_result(None)

    def kill(self) -> None:
        """Kill the process, along with any that the user's function has started."""
        with self.kill_lock:
            if self.process.returncode is None:
                self.process.send_signal(END_SIGNAL)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(END_SECONDS)
                if self.process.returncode != 0:
                    # The supervisor has not done its work, because it was still starting or was itself killed.
                    with suppress(ProcessLookupError):
                        os.killpg(self.process.pid, signal.SIGKILL)
                self.process.communicate()


class FunctionPool:
    """A pool of `count` threads, each with its own process that runs `module` and answers one call at a time."""

    def __init__(self, module: str, argument: str, count: int, seconds: float, key: str) -> None:
        """Limit each call to `seconds`. `key` names the setting behind that limit, for error messages."""
        self.command = module, argument
        self.limit = seconds, key
        self.count = count
        self.closed = False
        self.threads = ThreadPoolExecutor(count)
        self.overlapping: ThreadPoolExecutor | None = None
        self.call_ids = itertools.count()
        self.workers: dict[object, tuple[FunctionProcess, Reply]] = {}
        """Each process with its greeting, by the thread that owns it or by its index among the shared processes."""
        self.lock = threading.Lock()

    def start(self) -> Reply:
        """Start a process, and return the greeting that it sends once it has loaded the user's code."""
        return self.threads.submit(self._call, None).result()

    def overlap_calls(self, limit: int) -> None:
        """Let up to `limit` calls share the processes from now on. Their service must be async, and requests dicts."""
        with self.lock:
            self.workers = {("shared", index): each for index, each in enumerate(self.workers.values())}
        self.overlapping = ThreadPoolExecutor(limit)

    def submit(self, request: Any) -> Future[Reply]:
        if self.overlapping:
            return self.overlapping.submit(self._call_shared, request, next(self.call_ids))
        return self.threads.submit(self._call, request)

    def close(self) -> None:
        for threads in filter(None, (self.overlapping, self.threads)):
            threads.shutdown(wait=False, cancel_futures=True)
        with self.lock:
            self.closed = True
            for worker, _ in self.workers.values():
                worker.kill()

    def _call(self, request: object) -> Reply:
        """Pass a request to this thread's process."""
        worker, greeting = self._loaded_process(threading.get_ident())
        return worker.request_reply(request, *self.limit) if worker and request is not None else greeting

    def _call_shared(self, request: dict[str, Any], call_id: int) -> Reply:
        """Pass a request to a process that other calls use too.

        If that process crashes or its event loop is blocked, any of its calls may be the cause. So each is repeated in
        a process of its own, where only the faulty one fails.
        """
        worker, greeting = self._loaded_process(("shared", call_id % self.count))
        if worker is None:
            return greeting
        if (reply := worker.request_among_others(request, call_id, self.limit[0])) is None:
            return self.threads.submit(self._call, request).result()
        return {"error": _timeout_message(*self.limit)} if reply.get("timed_out") else reply

    def _loaded_process(self, owner: object) -> tuple[FunctionProcess | None, Reply]:
        """Return the process of `owner` and its greeting, or None and an error. A process that has died is replaced."""
        with self.lock:
            if self.closed:
                return None, {"error": "was closed"}
            if owner not in self.workers or not self.workers[owner][0].is_alive:
                self.workers[owner] = FunctionProcess(*self.command), {}
            worker, greeting = self.workers[owner]
        with worker.send_lock:
            if not worker.has_greeted:
                greeting |= worker.request_reply(None, START_SECONDS, "to load")
                worker.has_greeted = True
        if "error" in greeting:
            worker.kill()
            return None, {"error": f"cannot be loaded: {greeting['error']}"}
        return worker, greeting
