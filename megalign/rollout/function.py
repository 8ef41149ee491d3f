"""A reward that is a Python function: the user's, or `math`."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from megalign.data.prompts import Prompt
from megalign.data.records import plain_keys
from megalign.errors import RewardError
from megalign.rollout.settings import Reward

START_SECONDS = 600


def gold(prompt: Prompt, reward: Reward) -> Any:
    column = reward.column or "answer"
    value = plain_keys(prompt.row).get(column.strip().lower())
    if not isinstance(value, str | int | float) or value != value or not str(value).strip():
        raise prompt.place.error(f"the math reward needs the right answer in {column!r}; rewards.column names another")
    return value


class _Worker:
    def __init__(self, source: str) -> None:
        (self.connection, theirs), self.ending = Pipe(), threading.Lock()
        command = [sys.executable, "-u", "-m", "megalign.rollout.function_worker", source, str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )

    def ask(self, request: object, seconds: float) -> dict[str, Any]:
        """Without a request, waits for the function to load. After a time-out or a crash, the worker is ended."""
        try:
            if request is not None:
                self.connection.send_bytes(json.dumps(request).encode())
            if self.connection.poll(seconds):
                return json.loads(self.connection.recv_bytes())
            fault = f"gave no answer in {seconds:g} s (rewards.timeout)"
        except (EOFError, OSError):
            fault = "crashed its process"
        self.end()
        return {"error": fault}

    def end(self) -> None:
        """With any processes that the function has started."""
        with self.ending:
            if self.process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.communicate()


class FunctionReward:
    """Each of its threads has a worker process, and makes one call at a time."""

    def __init__(self, reward: Reward) -> None:
        self.reward, self.closed = reward, False
        self.threads = ThreadPoolExecutor(reward.workers)
        self.workers: dict[int, _Worker] = {}
        self.lock = threading.Lock()

    def start(self) -> None:
        self.threads.submit(self._worker).result()

    def submit(self, prompt: Prompt, completions: Sequence[str]) -> Callable[[], list[float]]:
        row = {"gold": gold(prompt, self.reward)} if self.reward.kind == "math" else prompt.row
        request = [[prompt.text] * len(completions), list(completions), [row] * len(completions)]
        return self.threads.submit(self._call, request).result

    def rest(self) -> None:
        """Its workers hold none of the device's memory."""

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        with self.lock:
            self.closed = True
            for worker in self.workers.values():
                worker.end()

    def _worker(self) -> _Worker:
        with self.lock:
            if self.closed:
                raise RewardError("was closed")
            worker = self.workers.get(threading.get_ident())
            if worker and worker.process.returncode is None:
                return worker
            worker = self.workers[threading.get_ident()] = _Worker(self.reward.source)
        if error := worker.ask(None, START_SECONDS).get("error"):
            worker.end()
            raise RewardError(f"cannot be loaded: {error}")
        return worker

    def _call(self, request: object) -> list[float]:
        reply = self._worker().ask(request, self.reward.timeout)
        if "error" in reply:
            raise RewardError(reply["error"])
        return reply["scores"]
