"""This process's place among the ranks of a run, and what they tell each other."""

import atexit
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from megalign.errors import MegalignError, UserError, reason_of
from megalign.platform import slurm
from megalign.platform.device import BACKEND, CUDA, gpu_count

TIMEOUT = timedelta(minutes=30)
POLL_SECONDS = 1.0
"""The longest that a rank keeps the others waiting while it waits for a server."""
STORE_FILE = "MEGALIGN_STORE_FILE"

_flags = itertools.count()

slurm.adopt()


def launched() -> bool:
    """Whether a launcher (torchrun, srun, or our own) has started this process as a rank."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return int(os.environ["RANK"]) if launched() else 0


def world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if launched() else 1


def on_this_machine(count: int) -> int:
    """How many of a run's `count` ranks."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", count))


@cache
def store() -> dist.Store:
    """The key-value store of this run's ranks. It works before the process group exists, and after it breaks."""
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
        # srun may show each task its own GPU alone.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) if gpu_count() > 1 else 0)
    if not launched() or STORE_FILE in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(BACKEND, store=store(), rank=rank(), world_size=world_size(), timeout=TIMEOUT)
    atexit.register(disconnect)


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def from_leader(flag: bool) -> bool:
    """Rank 0's flag, on every rank that a launcher has started. It needs no process group."""
    if world_size() == 1:
        return flag
    key = f"flag {next(_flags)}"
    if rank() == 0:
        store().set(key, str(int(flag)))
    if (answer := store().get(key)) == b"failed":
        raise MegalignError("rank 0 has failed")
    return answer == b"1"


def fail_followers() -> None:
    """Rank 0 has failed, so ranks that wait for its next flag fail too."""
    store().set(f"flag {next(_flags)}", "failed")


def gather[T](value: T, group: Any = None) -> list[T]:
    """Every rank's value, on every rank, of a group or else of the run."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def broadcast[T](value: T) -> T:
    """Rank 0's value, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def on_leader[T](work: Callable[[], T]) -> T:
    """Rank 0 does it, and every rank gets the result, or the error if that is the user's or the disk's."""
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[1] = str(error)
        except OSError as error:
            outcome[1] = f"{error.filename or 'a file of the run'}: {reason_of(error)}"
    outcome = broadcast(outcome)
    if outcome[1] is not None:
        raise UserError(outcome[1])
    return outcome[0]


def await_leader[T](future: Future[T] | None, pause: Callable[[], None] | None = None) -> T:
    """Every rank gets the result or the error of rank 0's future, however long that takes. The others pass None."""
    while not broadcast(future is not None and bool(wait([future], POLL_SECONDS).done)):
        if pause:
            pause()
    outcome: Any = None
    if future:
        outcome = error if isinstance(error := future.exception(), MegalignError) else future.result()
    if isinstance(outcome := broadcast(outcome), MegalignError):
        raise outcome
    return outcome


def in_step(work: Iterator[object], between: Callable[[], None]) -> None:
    """Do this rank's work, a piece at a time. All ranks call `between` together, until none has a piece left."""
    done = object()
    while any(gather(next(work, done) is not done)):
        between()
