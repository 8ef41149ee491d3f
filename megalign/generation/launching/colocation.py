"""Colocation: a run starts its generation servers on its own devices, and puts them to sleep for each update."""

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import which

import torch
from torch import Tensor

from megalign.errors import MegalignError, UserError, WorkerError, as_user_error
from megalign.generation.launching import supervisor
from megalign.generation.launching.settings import ServerCommand, ServerSettings
from megalign.generation.remote import RemoteGenerator, Transfer
from megalign.generation.server_pool import ServerPool
from megalign.generation.servers.inference_server import InferenceServer
from megalign.generation.transfer.group import local_address
from megalign.platform import ranks, signals
from megalign.platform.device import CUDA, release_cached_memory
from megalign.platform.thread_pool import DaemonThreadPool, first_results
from megalign.rpc.protocol import TOKEN
from megalign.run_context import RunContext

LOG_LINES = 15
"""The number of lines of a server's log that an error shows."""


@dataclass(frozen=True)
class RankPlace:
    """Where a rank runs."""

    machine: tuple[str | None, ...]
    gpu: str | None
    """The entry of `CUDA_VISIBLE_DEVICES` that names the rank's GPU."""


def ranks_by_server(places: Sequence[RankPlace], tp: int) -> list[list[int]]:
    """Return, for each server, the ranks whose devices it shares. The first of them starts the server."""
    machines: dict[object, list[int]] = {}
    for rank, place in enumerate(places):
        machines.setdefault(place.machine, []).append(rank)
    if places[0].gpu is None:
        return list(machines.values())
    if uneven := [len(each) for each in machines.values() if len(each) % tp]:
        raise UserError(f"rollout.server.tp={tp} does not divide the {uneven[0]} GPUs that the run has on one machine")
    groups = [list(range(start, start + tp)) for start in range(0, len(places), tp)]
    for group in groups:
        if len({places[rank].machine for rank in group}) > 1 or len({places[rank].gpu for rank in group}) < tp:
            raise UserError(f"rollout.server.tp={tp}: ranks {group} have to be on one machine, and see all its GPUs")
    return groups


class SupervisedServer:
    """A rank's handle on a supervisor process, which runs one server for as long as its standard input is open."""

    def __init__(self, command: ServerCommand, host: str, variables: dict[str, str], log: Path) -> None:
        self.host, self.log = host, log
        if not which(command.words[0]):
            raise UserError(
                f"cannot start {command.engine}, because there is no program {command.words[0]}: give its command as "
                "rollout.server.command, or the URL of a running server as rollout.urls"
            )
        # With -P, the files beside the supervisor cannot shadow Python's own modules.
        words = [sys.executable, "-P", supervisor.__file__, command.engine, "--colocated", f"--host={host}"]
        with as_user_error(f"write to {log}"):
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                self.process = subprocess.Popen(
                    [*words, "--", *command.words],
                    env=os.environ | command.variables | variables,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=file,
                    # A signal to the run's process group must not end the supervisor before it has cleaned up.
                    start_new_session=True,
                )

    def await_url(self) -> str:
        """Return the server's URL once it is ready. Raise `WorkerError` if it fails to start."""
        assert self.process.stdout
        if not (port := self.process.stdout.readline().decode().strip()):
            lines = self.log.read_text(errors="replace").splitlines()[-LOG_LINES:]
            raise WorkerError("\n    ".join([f"a server has failed to start. The last lines of {self.log}:", *lines]))
        return f"http://[{self.host}]:{port}" if ":" in self.host else f"http://{self.host}:{port}"

    def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()


@contextmanager
def colocated_servers(command: ServerCommand, settings: ServerSettings, logs: Path) -> Iterator[tuple[list[str], str]]:
    """Start servers on the run's devices, and yield their URLs and their bearer token. All ranks call this together."""
    token, places = ranks.broadcast(secrets.token_hex(24)), ranks.gather(_place())
    groups = ranks_by_server(places, settings.tp)
    # Any rank may send weights, so a server has to be reachable from other machines if the run has any.
    is_alone = len({place.machine for place in places}) == 1
    index = next((index for index, group in enumerate(groups) if group[0] == ranks.rank()), None)
    with ExitStack() as stack:
        thread = stack.enter_context(closing(DaemonThreadPool()))
        outcome: str | MegalignError | None = None
        waits: Iterator[float] = iter(())
        starting = None
        if index is not None:
            variables = {TOKEN: token}
            if CUDA:
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(str(places[rank].gpu) for rank in groups[index])
            host, log = supervisor.LOOPBACK if is_alone else _own_address(), logs / f"server_{index}.log"
            try:
                server = stack.enter_context(closing(SupervisedServer(command, host, variables, log)))
                waits = ranks.poll(starting := thread.submit(server.await_url))
            except UserError as error:
                outcome = error
        ranks.wait_in_lockstep(waits, partial(_check_wait, limit=settings.wait, logs=logs))
        outcomes = ranks.gather((starting.exception() or starting.result()) if starting else outcome)
        if errors := [each for each in outcomes if isinstance(each, BaseException)]:
            raise errors[0]
        yield [each for each in outcomes if isinstance(each, str)], token


def _check_wait(seconds: float, limit: float, logs: Path) -> None:
    if seconds > limit:
        raise WorkerError(f"a server is not ready after {limit:g} s (rollout.server.wait); the logs are in {logs}")
    if any(ranks.gather(signals.received())):
        raise WorkerError("the run received a stop signal while its servers were starting")


def _place() -> RankPlace:
    # SLURM and torchrun may treat one host as several nodes.
    machine = socket.gethostname(), os.environ.get("SLURMD_NODENAME"), os.environ.get("GROUP_RANK")
    if not CUDA:
        return RankPlace(machine, None)
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.current_device()
    return RankPlace(machine, visible.split(",")[index] if visible else str(index))


def _own_address() -> str:
    """Return this machine's address on the network over which the ranks have met."""
    return os.environ.get("SLURMD_NODENAME") or local_address(os.environ["MASTER_ADDR"])


class SleepingGenerator(RemoteGenerator):
    """A generator whose servers hold GPU memory only from a `refit` until the next `release`."""

    def __init__(
        self, pool: ServerPool | None, transfer: Transfer | None, context: RunContext, keep_weights: bool
    ) -> None:
        """With `keep_weights`, a sleeping server keeps its weights in host memory, as a refit may not replace all."""
        super().__init__(pool, transfer, context)
        self.keep_weights, self.is_asleep = keep_weights, False
        self.servers = [each for each in pool.servers if isinstance(each, InferenceServer)] if pool else []
        self.threads = DaemonThreadPool(len(self.servers))

    def check(self) -> None:
        """Check the servers, and then put them to sleep, so that the trainer can load its models."""
        super().check()
        self._sleep(pause=None)

    def refit(self, weights: Iterable[tuple[str, Tensor]], version: int | None = None) -> None:
        if self.is_asleep:
            release_cached_memory()
            # No server may wake before every rank has freed its cache.
            ranks.gather(None)
            self._call_servers(lambda server: server.wake(), "wake", self.context.check_stop)
            self.is_asleep = False
        super().refit(weights, version)

    def release(self) -> None:
        # An exception is about to end the run, and the other ranks may not share it, so no collective is safe.
        if not self.is_asleep and sys.exception() is None:
            self._sleep(self.context.check_stop)

    def close(self) -> None:
        self.threads.close()
        super().close()

    def _sleep(self, pause: Callable[[], None] | None) -> None:
        self._call_servers(lambda server: server.sleep(self.keep_weights), "sleep", pause)
        self.is_asleep = True

    def _call_servers(
        self, call: Callable[[InferenceServer], None], name: str, pause: Callable[[], None] | None
    ) -> None:
        """Make a call on every server at once. A failure is only a warning, since the next refit deals with it."""

        def attempt(server: InferenceServer) -> None:
            try:
                server.endpoint.with_retries(partial(call, server))
            except WorkerError as error:
                self.context.print(f"warning: a server has failed to {name}: {error}")

        calls = [self.threads.submit(attempt, server) for server in self.servers]
        ranks.await_rank_0(first_results(calls, len(calls)) if self.pool else None, pause)
