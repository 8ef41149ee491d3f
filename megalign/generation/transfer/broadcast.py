"""Send the weights by collective broadcast: each pipeline stage's first rank sends its part to all servers at once."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import replace
from functools import partial
from itertools import accumulate
from operator import methodcaller
from urllib.parse import urlsplit

from megalign.bridge.buckets import Bucket, pack
from megalign.errors import first_line
from megalign.generation.transfer.attempt import InFlight, RefitAttempt, call_server, in_thread, wait_alone
from megalign.generation.transfer.group import TIMEOUT_SECONDS, Backend, BroadcastGroup, gpu_uuid
from megalign.generation.transfer.target import RefitTarget, ServerProfile
from megalign.generation.transfer.transport import Transport
from megalign.platform import ranks
from megalign.platform.device import on_one_cpu_thread
from megalign.rpc.endpoint import ServerUnavailableError

FAILURE_REPLY_SECONDS = 3.0
"""How long to wait, after a broadcast has failed, for a server's reply that shows whose fault it was."""


class BroadcastTransport(Transport):
    """The transfer method `broadcast`.

    The pipeline stages take turns, each with a process group of its own that lasts from one refit to the next.
    They cannot send at once: two servers that took two stages' buckets in different orders would wait for each other.
    """

    def __init__(self) -> None:
        self._gpus = ranks.gather_on_host(gpu_uuid())
        self._group: BroadcastGroup | None = None
        self._connected: Future[None] = Future()
        self._members: dict[int, RefitTarget] = {}
        self._version = ""
        """The version that the members have, unless they have been restarted or refitted by another run."""

    def connects(self, profiles: Collection[ServerProfile]) -> bool:
        return self._backend(profiles) is not None

    def send(self, attempt: RefitAttempt) -> None:
        place = attempt.weights.place
        attempt.pause_servers(methodcaller("begin_buckets", "broadcast"))
        members = dict(attempt.targets)
        is_intact = members == self._members and all(attempt.profiles[n].version == self._version for n in members)
        if not is_intact or (place.stages > 1 and any(target.holds_one_group for target in members.values())):
            self._drop_group()
        self._version = ""
        for stage in range(place.stages):
            if stage == place.stage and members:
                with on_one_cpu_thread():
                    self._send_stage(attempt, members)
            attempt.share_failures()
            attempt.check_stop()
            if attempt.targets != members or not members:
                # The broadcast has failed for all its members, so the others need another attempt.
                attempt.targets.clear()
                self._drop_group()
                return
        attempt.check_complete()
        attempt.call(methodcaller("end_buckets"))
        self._members, self._version = members, str(attempt.version)

    def close(self) -> list[Future[None]]:
        if not self._group:
            return []
        leave = methodcaller("leave", self._group.invitation.name)
        self._drop_group()
        return [call_server(target, leave) for target in self._members.values()]

    def _backend(self, profiles: Collection[ServerProfile]) -> Backend | None:
        """Return the fastest backend that all the servers have. NCCL needs a GPU of its own for each member."""
        gpus = [*set(self._gpus), *(gpu for profile in profiles for gpu in profile.gpus)]
        has_nccl = None not in gpus and len(set(gpus)) == len(gpus)
        shared = (
            each for profile in profiles for each in profile.backends if all(each in p.backends for p in profiles)
        )
        return next((backend for backend in shared if backend == "gloo" or has_nccl), None)

    def _send_stage(self, attempt: RefitAttempt, members: Mapping[int, RefitTarget]) -> None:
        """Gather this stage's tensors. Its first rank sends them, and reads on after a failure so that none hangs."""
        in_flight = InFlight()
        tensors = attempt.read(own_stage=True, in_flight=in_flight)
        if not attempt.weights.place.is_first:
            deque(tensors, maxlen=0)
            return
        if not self._group:
            self._form_group(attempt)
        for bucket in pack(tensors):
            in_flight.start(len(bucket.data), partial(self._start_bucket, attempt, bucket))
            del bucket
        in_flight.wait()

    def _form_group(self, attempt: RefitAttempt) -> None:
        profiles = [attempt.profiles[index] for index in attempt.targets]
        *first_ranks, size = accumulate((profile.ranks for profile in profiles), initial=1)
        hosts = [str(urlsplit(target.endpoint.url).hostname) for target in attempt.targets.values()]
        backend = self._backend(profiles)
        assert backend
        try:
            self._group = group = BroadcastGroup.as_sender(
                f"megalign-{attempt.weights.place.stage}", backend, size, hosts
            )
        except (OSError, RuntimeError) as error:
            self._fail(attempt, dict.fromkeys(attempt.targets, error))
            return
        self._connected = in_thread(group.connect)

        def join(first_rank: int, target: RefitTarget) -> None:
            target.join(replace(group.invitation, nccl_id=group.nccl_id() if backend == "pynccl" else b""), first_rank)

        calls = {
            index: call_server(target, partial(join, first_rank))
            for (index, target), first_rank in zip(attempt.targets.items(), first_ranks, strict=True)
        }
        # SGLang may put off NCCL's connection until the first bucket, so only the calls are waited for.
        self._finish(attempt, calls, seconds=TIMEOUT_SECONDS + FAILURE_REPLY_SECONDS)

    def _start_bucket(self, attempt: RefitAttempt, bucket: Bucket) -> Callable[[], None] | None:
        if not (group := self._group):
            return None
        connected, receive = self._connected, methodcaller("receive", bucket.contents, group.invitation.name)

        def broadcast() -> None:
            connected.result()
            group.broadcast(bucket.data)

        calls = {index: call_server(target, receive) for index, target in attempt.targets.items()}
        return partial(self._finish, attempt, calls, in_thread(broadcast))

    def _finish(
        self, attempt: RefitAttempt, calls: Mapping[int, Future[None]], *own: Future[None], seconds: float = math.inf
    ) -> None:
        """Wait for the servers' calls, and for this rank's side of them.

        A failed broadcast fails for all its members, so it is counted against the first server to report an error.
        """
        wait_alone([*calls.values(), *own], until_failure=True, seconds=seconds)
        if all(each.done() and not each.exception() for each in (*calls.values(), *own)):
            return
        done, hanging = wait(calls.values(), FAILURE_REPLY_SECONDS, FIRST_EXCEPTION)
        errors = {index: error for index, each in calls.items() if each in done and (error := each.exception())}
        own_error = next((each.exception() for each in own if each.done()), None) or TimeoutError("no answer")
        self._fail(attempt, errors or {index: own_error for index, each in calls.items() if each in (hanging or done)})

    def _fail(self, attempt: RefitAttempt, errors: Mapping[int, BaseException]) -> None:
        """Give up the group. A retry may help after any error, since it starts with a new group."""
        self._drop_group()
        for index, error in errors.items():
            url = attempt.targets[index].endpoint.url
            reason = first_line(error) if url in str(error) else f"{url}: {first_line(error)}"
            attempt.fail({index: ServerUnavailableError(f"{reason}, in the broadcast of the weights")})

    def _drop_group(self) -> None:
        group, self._group, self._connected = self._group, None, Future()
        if group:
            group.close()
