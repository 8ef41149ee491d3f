"""Score answers with a reward worker. The worker receives each chat untokenised, and applies its own chat template."""

import threading
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from megalign.data.images.parts import chat_images, map_chat_images
from megalign.data.prompts import Prompt
from megalign.errors import RewardError, UserError
from megalign.platform import ranks
from megalign.platform.thread_pool import DaemonThreadPool
from megalign.rewards.classifier import without_images
from megalign.rewards.pending import PendingScores
from megalign.rewards.settings import RewardSource
from megalign.rpc.endpoint import Endpoint, InputRefusedError
from megalign.rpc.protocol import CHATS, ChatToScore, in_requests
from megalign.rpc.triton_client import describe, encode_messages, infer
from megalign.run_context import RunContext

DEFAULT_CONCURRENT_REQUESTS = 16
"""The requests in flight from each rank, so that the worker can batch them. `rewards.workers` overrides it."""


class RemoteReward:
    """The client of a reward worker."""

    def __init__(self, reward: RewardSource, context: RunContext) -> None:
        self.endpoint = Endpoint(reward.source, "rewards", reward.timeout, reward.retries, context)
        self.closed = threading.Event()
        self.threads = DaemonThreadPool(reward.workers if reward.workers > 1 else DEFAULT_CONCURRENT_REQUESTS)
        self.ignored_images: str | None = None

    def start(self) -> None:
        ranks.connect()
        future = None
        if ranks.rank() == 0:
            future = self.threads.submit(self.endpoint.with_retries, partial(describe, self.endpoint))
        worker = ranks.await_rank_0(future)
        if not worker.scores_chats:
            raise UserError(f"rewards: {self.endpoint.url} is a {worker.kind} worker, which gives no rewards")
        self.ignored_images = None if worker.scores_images else f"its model, {worker.model}, has no vision tower"

    def submit(self, prompt: Prompt, completions: Sequence[str]) -> PendingScores[list[float]]:
        def request_scores() -> list[float]:
            chat = without_images(prompt.chat) if self.ignored_images else prompt.chat
            images = [b64encode(image.read()).decode() for image in chat_images(chat)]
            messages = map_chat_images(chat, lambda part: {"type": "image"})
            chats = [
                ChatToScore(messages=messages, tools=prompt.tools, completion=each, images=images)
                for each in completions
            ]
            replies = [
                infer(self.endpoint, CHATS, {"chats": encode_messages(*request)[:, None]})
                for request in in_requests(chats, lambda each: sum(map(len, each.images)))
            ]
            return [score for outputs in replies for score in outputs["rewards"].tolist()]

        return PendingScores(self.threads.submit(self.endpoint.with_retries, request_scores, self.closed), _read_scores)

    def offload(self) -> None:
        """Do nothing, because the model is in the worker's process."""

    def close(self) -> None:
        self.closed.set()
        self.threads.close()
        self.endpoint.close()


def _read_scores(future: Future[list[float]]) -> list[float]:
    """Return the scores. Only a refusal is this prompt's own failure: any other is a `WorkerError`, never skipped."""
    try:
        return future.result()
    except InputRefusedError as error:
        raise RewardError(f"failed: {error}") from None
