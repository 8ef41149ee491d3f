"""The client of a critic that runs on a worker. Rank 0 calls the worker, while the other ranks poll for the result."""

import secrets
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megalign.data.sample import Group, Sample, flatten_branches, flatten_groups
from megalign.engine.settings import Optim
from megalign.errors import NonFiniteError, RemoteModelError, UserError, WorkerError
from megalign.platform import ranks, stall
from megalign.platform.thread_pool import DaemonThreadPool
from megalign.recipes.ppo.critic import CRITIC, CriticSettings
from megalign.recipes.requirements import RemoteSave, RemoteSetup
from megalign.rpc.endpoint import Endpoint
from megalign.rpc.protocol import (
    BeginCall,
    ImagePlace,
    ImagesCall,
    SaveCall,
    TrainCall,
    ValuesCall,
    concatenate_rows,
    flat_tokens,
    in_requests,
    save_name,
    split_rows,
)
from megalign.rpc.triton_client import WorkerRequirements, call, describe
from megalign.settings import Settings, narrow_to


class RemoteCritic:
    """A critic on a worker.

    The worker answers only the session that began last, so a worker that has restarted is never mistaken for one that
    still has this run's state.
    """

    def __init__(self, settings: CriticSettings, setup: RemoteSetup) -> None:
        assert settings.url
        self.settings, self.steps = settings, setup.total_steps
        self.worker_requirements = WorkerRequirements(CRITIC, setup.policy)
        self.endpoint = Endpoint(settings.url, "ppo.critic", settings.timeout, settings.retries, setup.context)
        self.run_id, self.owner = setup.run_id, f"{setup.run_id}.{secrets.token_hex(8)}"
        self.thread, self.session = DaemonThreadPool(), secrets.token_hex(8)
        self.has_images = setup.has_images
        self.saved: str | None = None
        self.updates = self.saved_updates = 0

    def check(self) -> None:
        self._on_rank_0(partial(self.worker_requirements.check, self.endpoint))
        if self.has_images and not (worker := self._on_rank_0(partial(describe, self.endpoint))).reads_images:
            raise UserError(
                f"the rows have images, but the critic at {self.endpoint.url}, {worker.model}, has no vision tower"
            )

    def restore(self, save: RemoteSave | None) -> None:
        self.saved = save.name if save else None
        # A run prunes only the saves of its own owner. So it takes over a save's owner only if this very run has made
        # the save, and not if its folder is a copy of another run's, or has replaced one.
        if save and save.owner and save.owner.startswith(self.run_id):
            self.owner = save.owner
        self.updates = self.saved_updates = self._on_rank_0(self._begin_session)

    def save(self, step: int, keep: Iterable[int]) -> RemoteSave:
        name = ranks.broadcast(save_name(step))
        self._request(SaveCall(session=self.session, name=name, run=self.owner, keep=list(keep)))
        self.saved, self.saved_updates = name, self.updates
        return RemoteSave(name, self.owner)

    def values(self, groups: Sequence[Group]) -> list[NDArray[np.float32]]:
        samples = flatten_groups(groups)
        return split_rows(
            self._request(ValuesCall(session=self.session), samples)["values"], [each.scored for each in samples]
        )

    def train(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        message = TrainCall(
            session=self.session, number=self.updates + 1, lr=self.settings.optim.lr_at(step, self.steps)
        )
        reply = self._request(message, flatten_groups(groups), "returns", "old_values")
        if "not_finite" in reply:
            raise NonFiniteError(f"the critic: {reply['not_finite']}")
        self.updates += 1
        return dict(reply["metrics"])

    def close(self) -> None:
        self.thread.close()
        self.endpoint.close()

    def _begin_session(self) -> int:
        """Start a session from the last save, or from the starting weights. Return the worker's update count."""
        self.worker_requirements.check(self.endpoint)
        optim = narrow_to(self.settings.optim, Optim)
        message = BeginCall(session=self.session, save=self.saved, optim=optim, clip=self.settings.clip)
        return int(call(self.endpoint, message)["updates"])

    def _request(self, message: Settings, samples: Sequence[Sample] = (), *values: str) -> dict[str, Any]:
        """Send a call with the samples and their named `values`, and return the reply on every rank.

        If the worker has lost the session, it is started again, provided that no update has followed the last save.
        """

        def attempt() -> dict[str, Any]:
            arrays = {name: concatenate_rows([each.values[name] for each in samples], np.float32) for name in values}
            # The worker takes plain sequences. Its loss is a mean over tokens, so each branch can be one.
            if branches := [branch for branch in flatten_branches(samples) if branch.scored]:
                arrays |= flat_tokens([each.tokens for each in branches])
                arrays["mask"] = concatenate_rows([each.mask for each in branches], np.bool_)
            reply = self._call_with_images(message, branches, arrays)
            if "lost" in reply and self.updates == self.saved_updates:
                self._begin_session()
                reply = self._call_with_images(message, branches, arrays)
            if "lost" in reply:
                raise WorkerError(
                    f"{self.endpoint.url} has restarted or served another client, and lost this run's updates"
                )
            return reply

        return self._on_rank_0(attempt)

    def _call_with_images(self, message: Settings, rows: list[Sample], arrays: dict[str, Any]) -> dict[str, Any]:
        """Send a call that names its rows' images. If the worker lacks some, send those and repeat the call."""
        spans = [(row, span, span.image.digest.hex()) for row, sample in enumerate(rows) for span in sample.images]
        if places := [
            ImagePlace(row=row, digest=digest, max_tokens=span.image.max_tokens, start=span.start, stop=span.stop)
            for row, span, digest in spans
        ]:
            message = message.model_copy(update={"images": places})
        reply = call(self.endpoint, message, **arrays)
        if "missing" not in reply:
            return reply
        images = {digest: span.image for _, span, digest in spans}
        for contents in in_requests((b64encode(images[each].read()).decode() for each in reply["missing"]), len):
            call(self.endpoint, ImagesCall(session=self.session, contents=contents))
        return call(self.endpoint, message, **arrays)

    def _on_rank_0[T](self, work: Callable[[], T]) -> T:
        try:
            future = self.thread.submit(self.endpoint.with_retries, work) if ranks.rank() == 0 else None
            return ranks.await_rank_0(future, stall.heartbeat)
        except WorkerError as error:
            reason = str(error)
        # Raised outside the `except` block, its `__context__` is any error that was already stopping the run.
        raise RemoteModelError(f"the critic: {reason}")
