"""This process's rank, the process group, and small exchanges of Python values between ranks."""

import atexit
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from megalign.errors import MegalignError, UserError, error_reason
from megalign.platform import slurm
from megalign.platform.device import BACKEND, CUDA, device, gpu_count, memory_bytes, on_device

TIMEOUT = timedelta(minutes=30)
POLL_SECONDS = 1.0
"""The longest that rank 0 keeps the other ranks in a collective while it waits for a server."""
STORE_FILE = "MEGALIGN_STORE_FILE"
"""The environment variable through which our own launcher names the file at which its ranks rendezvous."""

_message_numbers = itertools.count()

slurm.export_rank_variables()


def check_variables(environment: Mapping[str, str]) -> None:
    """Refuse an environment in which this process may be one of many ranks, but could not join the others."""
    tasks = slurm.tasks_in_step(environment)
    size = environment.get("WORLD_SIZE")
    if STORE_FILE in environment or "TORCHELASTIC_RUN_ID" in environment:
        return
    if size == "1" and tasks > 1:
        raise UserError(f"WORLD_SIZE is 1, but srun has started {tasks} tasks: unset WORLD_SIZE and RANK")
    # Pyxis gives a lone task RANK=0 and nothing else.
    is_lone_task = tasks == 1 and environment.get("RANK") == environment.get("SLURM_PROCID") == "0"
    present = [f"{name}={environment[name]}" for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE") if name in environment]
    if not present or size == "1" or (is_lone_task and size is None):
        return
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in environment]:
        raise UserError(
            f"the environment has {', '.join(present)}, but not {', '.join(missing)}: set those too, or unset "
            "the others to let megalign number the ranks"
        )


def launched() -> bool:
    """Return whether a launcher (torchrun, srun, or our own) has started this process as a rank."""
    check_variables(os.environ)
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return int(os.environ["RANK"]) if launched() else 0


def world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if launched() else 1


def local_world_size(count: int) -> int:
    """Return how many of a run's `count` ranks are on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", count))


def memory_per_rank(count: int) -> int:
    """Return the bytes that one of a run's `count` ranks may use: a GPU's, or its share of the host's."""
    return memory_bytes() if CUDA else memory_bytes() // local_world_size(count)


@cache
def store() -> dist.Store:
    """Return the key-value store of this run's ranks. It works before the process group exists, and after it breaks."""
    if not launched():
        return dist.HashStore()
    if STORE_FILE in os.environ:
        return dist.FileStore(os.environ[STORE_FILE], world_size())
    shared, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # torchrun's store outlives a restart of its workers.
    return dist.PrefixStore(f"megalign/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)


def connect() -> None:
    """Join the process group, unless the caller already has."""
    if dist.is_initialized():
        return
    if CUDA:
        if gpu_count() > 1 and world_size() > 1 and "LOCAL_RANK" not in os.environ:
            raise UserError(f"LOCAL_RANK is not set, so this rank cannot tell which of {gpu_count()} GPUs is its own")
        # srun may show each task its own GPU alone.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) if gpu_count() > 1 else 0)
    if not launched() or STORE_FILE in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(BACKEND, store=store(), rank=rank(), world_size=world_size(), timeout=TIMEOUT)
    atexit.register(disconnect)


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
        _host_group.cache_clear()


def from_rank_0[T](value: T) -> T:
    """Give rank 0's JSON value to every rank that a launcher has started. It needs no process group."""
    if world_size() == 1:
        return value
    key = f"flag {next(_message_numbers)}"
    if rank() == 0:
        store().set(key, json.dumps(value))
    if (answer := store().get(key)) == b"failed":
        raise MegalignError("rank 0 has failed")
    return json.loads(answer)


def fail_other_ranks() -> None:
    """Tell the ranks that wait in `from_rank_0` that rank 0 has failed, so that they fail too."""
    store().set(f"flag {next(_message_numbers)}", "failed")


def gather[T](value: T, group: Any = None) -> list[T]:
    """Return every rank's value on every rank of `group`, which is by default the whole run."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def gather_numbers(*numbers: float) -> list[list[float]]:
    """For each of these numbers, return its value on every rank. This waits for the device, but only once."""
    local = on_device(torch.tensor(numbers, dtype=torch.float64))
    gathered = local.new_empty(world_size() * len(numbers))
    dist.all_gather_into_tensor(gathered, local)
    return gathered.view(-1, len(numbers)).T.tolist()


def broadcast[T](value: T) -> T:
    """Return rank 0's value on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def broadcast_in_place(array: NDArray[Any]) -> None:
    """Overwrite an array with rank 0's. It travels between the devices, which is the quick way for a large one."""
    if world_size() > 1:
        tensor = torch.from_numpy(array)
        received = tensor.to(device()) if rank() == 0 else torch.empty_like(tensor, device=device())
        dist.broadcast(received, 0)
        if rank() > 0:
            tensor.copy_(received)


def on_rank_0[T](work: Callable[[], T]) -> T:
    """Call `work` on rank 0, and return its result on every rank.

    A `UserError` or an `OSError` is raised on every rank, as a `UserError`.
    """
    result: Any = None
    failure = None
    if rank() == 0:
        try:
            result = work()
        except UserError as error:
            failure = str(error)
        except OSError as error:
            failure = f"{error.filename or 'a file of the run'}: {error_reason(error)}"
    result, failure = broadcast((result, failure))
    if failure is not None:
        raise UserError(failure)
    return result


def await_rank_0[T](future: Future[T] | None, pause: Callable[[], None] | None = None) -> T:
    """Return the result of rank 0's future on every rank, or raise its error, however long it takes.

    The other ranks pass None. All ranks meet every `POLL_SECONDS`, so that no collective times out, and call `pause`
    each time.
    """
    while not broadcast(future is not None and bool(wait([future], POLL_SECONDS).done)):
        if pause:
            pause()
    outcome: Any = None
    if future:
        error = future.exception()
        outcome = error if isinstance(error, MegalignError) else future.result()
    outcome = broadcast(outcome)
    if isinstance(outcome, MegalignError):
        raise outcome
    return outcome


def in_lockstep(work: Iterator[object], between: Callable[[], None]) -> None:
    """Advance this rank's iterator one item at a time, until every rank's is exhausted.

    All ranks call `between` together after each item, even those that have run out of work.
    """
    done = object()
    while any(gather_numbers(next(work, done) is not done)[0]):
        between()


def poll(future: Future[Any], timeout: float = math.inf) -> Iterator[float]:
    """Wait up to `timeout` seconds for a future. While it is not done, yield the time so far every `POLL_SECONDS`."""
    started, waited = time.monotonic(), 0.0
    while waited < timeout and not wait([future], min(POLL_SECONDS, timeout - waited)).done:
        waited = time.monotonic() - started
        yield waited


def wait_in_lockstep(waits: Iterator[float], between: Callable[[float], None]) -> None:
    """Wait until every rank has finished its own calls, such as those of rewards or tools.

    Like `poll`, `waits` yields the seconds that this rank's current call has taken so far. After each item, all ranks
    call `between` together, with the longest of their times.
    """
    while (longest := max(gather_numbers(next(waits, -1.0))[0])) >= 0:
        between(longest)


@cache
def _host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=TIMEOUT)


def broadcast_on_host[T](value: T) -> T:
    """Return rank 0's value on every rank, without waiting for the device. Use this for a value of every step."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, group=_host_group(), device=torch.device("cpu"))
    return box[0]


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise any rank's `UserError` on every rank, so that none is left waiting in a collective."""
    failure = None
    try:
        yield
    except UserError as error:
        failure = str(error)
    if failure := next(filter(None, gather_on_host(failure)), None):
        raise UserError(failure)


def gather_on_host[T](value: T) -> list[T]:
    """Return every rank's value on every rank, without waiting for the device."""
    return gather(value, _host_group()) if world_size() > 1 else [value]
