"""The process in which a reward function runs, so that it can be ended if it hangs. It speaks JSON on a socket."""

import asyncio
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megalign.errors import UserError
from megalign.platform import signals, userfile


def _load(source: str) -> Callable[..., Any]:
    if source == "math":
        from megalign.rollout.maths import right_answer

        return right_answer
    function = userfile.load(source)
    try:
        inspect.signature(function).bind([], [], [])
    except TypeError:
        raise UserError(f"{source} must be a function of prompts, completions and rows") from None
    return function


def _answer(function: Callable[..., Any], source: str, request: list[Any]) -> dict[str, Any]:
    try:
        result = function(*request)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except (Exception, SystemExit) as error:
        path = Path(source.rpartition(":")[0]).expanduser().resolve()
        return {"error": f"raised {userfile.describe(error, path)}"}
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        scores = list(result)
        if not isinstance(result, dict | set | bytes) and not any(isinstance(score, str) for score in scores):
            return {"scores": [float(score) for score in scores]}
    return {"error": f"returned {repr(result)[:80]}, not a list of numbers"}


def _end_with_the_rank(rank: Connection) -> None:
    """Standard input closes when the rank dies. A process of its own waits for that, whatever the function is doing."""
    if not os.fork():
        rank.close()
        os.read(0, 1)
        os.killpg(os.getpgrp(), signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def serve(source: str, rank: Connection) -> None:
    # A scheduler signals every process of a job. It is for the rank to stop, and to end this one then.
    signals.listen()
    _end_with_the_rank(rank)
    os.set_inheritable(rank.fileno(), False)
    signals.spare_children()
    try:
        function = _load(source)
    except UserError as error:
        return rank.send_bytes(json.dumps({"error": str(error)}).encode())
    rank.send_bytes(b"{}")
    with suppress(EOFError, OSError):
        while True:
            rank.send_bytes(json.dumps(_answer(function, source, json.loads(rank.recv_bytes()))).encode())


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
