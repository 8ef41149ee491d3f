"""The code that runs inside a `FunctionPool` process. It answers JSON requests on a socket, and dies with its rank."""

import asyncio
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megalign.errors import UserError
from megalign.platform import signals
from megalign.platform.user_code import user_file
from megalign.platform.user_code.supervisor import fork_under_supervisor

MAX_TEXT_CHARACTERS = 2**16
"""The length to which a tool's result or an error message is cut before it is sent, so a rank never holds more."""

MAX_CONCURRENT_CALLS = 1024

Service = tuple[dict[str, Any], Callable[[Any], Any]]
"""The greeting to send once the user's code is loaded, and the function that answers a request with a dict.

If that function is async, the process works on all the requests that it has received at once.
"""


class CallError(Exception):
    """A call of the user's function has failed. The message becomes the reply's `error`."""


def call(source: str, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Call a user's function, which may be async, and turn any exception into a `CallError`.

    `source` is its `file.py:name`, for finding the line that failed.
    """
    with _reporting_errors(source):
        result = function(*arguments, **named)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


async def call_async(source: str, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Call a user's async function on the running event loop, and turn any exception into a `CallError`."""
    with _reporting_errors(source):
        return await function(*arguments, **named)


@contextmanager
def _reporting_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        path = Path(source.rpartition(":")[0]).expanduser().resolve()
        raise CallError(f"raised {user_file.describe(error, path)}") from error


async def _serve_concurrently(rank: Connection, answer: Callable[[Any], Any]) -> None:
    """Answer each request in a task of its own. A reply repeats its request's `id`, since replies come in any order."""

    async def respond(request: dict[str, Any]) -> None:
        try:
            reply = await asyncio.wait_for(answer(request), request.get("timeout"))
        except CallError as error:
            reply = {"error": str(error)[:MAX_TEXT_CHARACTERS]}
        except TimeoutError:
            reply = {"timed_out": True}
        rank.send_bytes(json.dumps(reply | {"id": request.get("id")}).encode())

    # The default pool has few threads, which would limit a function that uses `asyncio.to_thread`.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_CONCURRENT_CALLS + 1))
    async with asyncio.TaskGroup() as tasks:
        with suppress(EOFError, OSError):
            while True:
                tasks.create_task(respond(json.loads(await asyncio.to_thread(rank.recv_bytes))))


def serve(load: Callable[[str], Service]) -> None:
    """Load a service with `load(argument)`, and answer the rank's requests until the socket closes."""
    rank = Connection(int(sys.argv[2]))
    # A scheduler signals every process of a job. Only the rank should react, and it then ends this process.
    signals.listen()
    fork_under_supervisor(rank)
    os.set_inheritable(rank.fileno(), False)
    signals.reset_in_children()
    try:
        reply, answer = load(sys.argv[1])
    except UserError as error:
        return rank.send_bytes(json.dumps({"error": str(error)[:MAX_TEXT_CHARACTERS]}).encode())
    with suppress(EOFError, OSError):
        if inspect.iscoroutinefunction(answer):
            rank.send_bytes(json.dumps(reply).encode())
            return asyncio.run(_serve_concurrently(rank, answer))
        while True:
            rank.send_bytes(json.dumps(reply).encode())
            try:
                reply = answer(json.loads(rank.recv_bytes()))
            except CallError as error:
                reply = {"error": str(error)[:MAX_TEXT_CHARACTERS]}
