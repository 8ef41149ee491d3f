"""Send the policy's weights to generation servers, in the fastest way that they support. See docs/refit.md."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import wait
from operator import methodcaller
from pathlib import Path
from urllib.parse import urlsplit

import torch
from torch import Tensor

from megalign.bridge.stream import WeightStream
from megalign.errors import UserError
from megalign.generation.transfer.attempt import RefitAttempt, call_server
from megalign.generation.transfer.broadcast import BroadcastTransport
from megalign.generation.transfer.http_buckets import HttpTransport
from megalign.generation.transfer.ipc import IpcTransport
from megalign.generation.transfer.settings import Method, TransferSettings
from megalign.generation.transfer.sglang_target import SglangTarget
from megalign.generation.transfer.shared_folder import FolderTransport
from megalign.generation.transfer.target import ADAPTER_NAME, RefitTarget, ServerProfile
from megalign.generation.transfer.transport import Transport
from megalign.generation.transfer.triton_target import TritonTarget
from megalign.generation.transfer.vllm_target import VllmTarget
from megalign.hf.checkpoint import HfCheckpoint
from megalign.platform import ranks
from megalign.platform.device import CUDA
from megalign.rpc.endpoint import Endpoint

LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}
CLEANUP_SECONDS = 10
"""How long a run waits for a server to be unpaused after a failure, or to free what it holds for the run."""
TARGETS: dict[str, type[RefitTarget]] = {"triton": TritonTarget, "vllm": VllmTarget, "sglang": SglangTarget}


class WeightSender:
    """The sender of a run's refits. Every rank has one, with its own endpoints, and all make the same calls."""

    def __init__(
        self,
        engine: str,
        endpoints: Sequence[Endpoint],
        model: HfCheckpoint,
        dtype: torch.dtype,
        settings: TransferSettings,
        folder: Path,
        colocated: bool = False,
    ) -> None:
        """`folder` is the run's own part of the shared folder. `colocated` servers are on the run's own devices."""
        self.targets = [TARGETS[engine](endpoint) for endpoint in endpoints]
        self._model, self._requested = model, settings.transfer
        self._folder = FolderTransport(folder, model, dtype)
        self._transports: dict[Method, Transport] = {"ipc": IpcTransport()} if colocated else {}
        # A user's loopback URL may be a tunnel or a container's port. SGLang would hang as it tries to connect back.
        may_be_forwarded = not colocated and any(urlsplit(each.url).hostname in LOOPBACK_HOSTS for each in endpoints)
        avoids_broadcast = engine == "sglang" and settings.transfer == "auto" and may_be_forwarded
        if not (colocated and CUDA) and not avoids_broadcast:
            self._transports["broadcast"] = BroadcastTransport()
        self._transports |= {"folder": self._folder, "http": HttpTransport()}
        self._used = set[Method]()
        """The methods that have worked."""
        # A colocated server may discard its base weights when it sleeps.
        self._merges = colocated
        """Whether any adapter is merged into the weights. This lasts, whichever servers a later refit is for, because
        an answer in flight has asked for the adapter or for the weights alone."""
        self._adapter_versions: dict[int, str] = {}
        """The version that each server has, if it has the base weights and an adapter."""

    def send(
        self, weights: Iterable[tuple[str, Tensor]], version: int, servers: Sequence[int], pause: Callable[[], None]
    ) -> Mapping[int, Exception]:
        """Give the weights to the servers with these indices, and return the error of each that has failed.

        `weights` is read again for each attempt. All ranks call `pause` together at intervals, and it may raise. No
        server is left paused, and one that has got only a part of the weights does not have the label `version`.
        """
        stream, failures, remaining = WeightStream.of(weights), dict[int, Exception](), set(servers)
        while remaining:
            targets = {index: self.targets[index] for index in sorted(remaining)}
            attempt = RefitAttempt(targets, stream, self._model, version, pause)
            try:
                method = self._try(attempt)
            finally:
                attempt.resume_servers(CLEANUP_SECONDS)
            remaining -= attempt.targets.keys()
            if method == "broadcast" and attempt.failures and self._gives_up_broadcast(attempt):
                continue
            failures |= attempt.failures
            remaining -= failures.keys()
        return failures

    def close(self) -> None:
        calls = [each for transport in self._transports.values() for each in transport.close()]
        if ranks.rank() == 0:
            calls += [call_server(each, methodcaller("unload_adapter")) for each in self.targets if each.adapter]
        wait(calls, CLEANUP_SECONDS)

    def _try(self, attempt: RefitAttempt) -> Method | None:
        """Make one attempt, and return the method that has carried the model's weights, if they were needed."""
        attempt.profiles = profiles = attempt.call(methodcaller("profile"))
        adapters, method = attempt.weights.adapters, None
        if adapters and (self._merges or not all(each.takes(adapters) for each in profiles.values())):
            adapters, self._merges = None, True
        attempt.content = "base" if adapters else "merged"
        if any(not adapters or self._adapter_versions.get(index) != each.version for index, each in profiles.items()):
            method = self._choose(profiles)
            self._transports[method].send(attempt)
        if adapters and attempt.targets:
            self._folder.send_adapter(attempt, adapters)

        def finish(target: RefitTarget) -> None:
            target.adapter = ADAPTER_NAME if adapters else None
            if target in attempt.paused:
                target.finish(attempt.version)
                del attempt.paused[target]

        attempt.call(finish)
        self._adapter_versions |= dict.fromkeys(attempt.targets, str(attempt.version) if adapters else "")
        if method and attempt.targets and method not in self._used:
            self._used.add(method)
            then = ", and from now on only the LoRA adapter" if adapters else ""
            self.targets[0].endpoint.context.print(f"the servers get the weights by rollout.transfer={method}{then}")
        return method

    def _choose(self, profiles: Mapping[int, ServerProfile]) -> Method:
        possible = self._possible(profiles.values())
        if self._requested == "auto" and possible:
            return possible[0]
        if self._requested != "auto" and self._requested in possible:
            return self._requested
        urls = ", ".join(self.targets[index].endpoint.url for index in profiles)
        raise UserError(
            f"rollout.transfer={self._requested} is not possible between this run and {urls}, but "
            f"{' or '.join(possible)} is. See docs/refit.md for what each method needs"
        )

    def _possible(self, profiles: Collection[ServerProfile]) -> list[Method]:
        return [
            method
            for method, transport in self._transports.items()
            if all(method in profile.methods for profile in profiles) and transport.connects(profiles)
        ]

    def _gives_up_broadcast(self, failed: RefitAttempt) -> bool:
        """Fall back to the next method for good, if a broadcast has never worked although its servers still answer."""
        if self._requested != "auto" or "broadcast" in self._used:
            return False
        context, reason = self.targets[0].endpoint.context, next(iter(failed.failures.values()))
        context.print(f"warning: {reason}. A server has to be able to connect to the run's ranks: see docs/refit.md")
        targets = {index: self.targets[index] for index in failed.failures}
        probe = RefitAttempt(targets, failed.weights, self._model, failed.version, failed.check_stop)
        probe.call(methodcaller("profile"))
        if not probe.failures:
            del self._transports["broadcast"]
        return not probe.failures
