"""What the model did in one episode: its calls, each of which is one branch of the episode's training sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from megalign.data.fields import Message
from megalign.data.images.image import Image, ImageSpan
from megalign.data.images.parts import chat_images, without_image_data
from megalign.data.sample import Sample, common_prefix, shared_length
from megalign.generation.generator import Completion

type Ending = Literal["done", "max_turns", "max_tokens", "context", "timeout", "template", "error"]
ENDINGS: tuple[Ending, ...] = get_args(Ending.__value__)


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One turn: the exact ids that the model was given, and those that it sampled.

    Only what differs from the previous call is stored, or an episode's size would grow with the square of its turns.
    """

    prompt_tokens: NDArray[np.int32]
    """The prompt's ids after the first `kept_tokens`, `[length]`."""
    completion: Completion
    """The answer. Its `experts` lack the first `kept_experts` rows."""
    kept_tokens: int = 0
    """The number of ids at the start of the prompt that the previous call's prompt and answer began with too."""
    kept_experts: int = 0
    """The number of those tokens that were also routed to the same experts as in the previous call."""
    kept_messages: int = 0
    """The number of messages at the start of the chat that the previous call's chat and reply began with too."""
    messages: Sequence[Message] = ()
    """The rest of the chat."""
    reply: Message = field(default_factory=dict)
    """The completion as an assistant's message."""
    call_error: str | None = None
    """The message for the model if it has written a malformed tool call."""
    images: tuple[ImageSpan, ...] = ()
    """The images of the whole prompt."""

    @classmethod
    def after(
        cls, previous: Sample | None, prompt: Sequence[int], completion: Completion, images: tuple[ImageSpan, ...] = ()
    ) -> Self:
        """Return the call that has answered `prompt`. `previous` is the branch of the call before, if there is one."""
        tokens = np.array(prompt, np.int32)
        kept, kept_experts = common_prefix(previous.tokens, tokens) if previous else 0, 0
        if previous and (images or previous.images):
            kept = shared_length(previous.without_experts(), Sample(tokens, np.zeros(len(tokens)), images=images))
        if previous and completion.experts is not None:
            kept_experts = min(kept, shared_length(previous, cls(tokens, completion, images=images).branch(None)))
            completion = replace(completion, experts=completion.experts[kept_experts:].copy())
        return cls(tokens[kept:].copy(), completion, kept, kept_experts, images=images)

    def prompt(self, previous: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return the whole prompt, `[length]`, given the ids of the previous call's prompt and answer."""
        return np.concatenate([previous[: self.kept_tokens], self.prompt_tokens])

    def branch(self, previous: Sample | None) -> Sample:
        """Return the prompt and the answer as one sequence that scores the answer, given the previous call's branch."""
        prompt, experts = self.prompt(previous.tokens) if previous else self.prompt_tokens, self.completion.experts
        if previous and previous.experts is not None and experts is not None:
            experts = np.concatenate([previous.experts[: self.kept_experts], experts])
        tokens = np.concatenate([prompt, self.completion.tokens])
        return Sample(tokens, np.arange(len(tokens)) >= len(prompt), experts=experts, images=self.images)


@dataclass(frozen=True)
class Trajectory:
    """One episode. A single answer is an episode of one call."""

    calls: Sequence[ModelCall]
    """The model calls. There are none if the episode ended before the model had answered."""
    ending: Ending
    reward: float | None = None
    """The reward that the environment or the agent has given. It is None if the run has neither."""
    step_rewards: Sequence[float] = ()
    """The reward that an environment has given to each call."""
    last_messages: Sequence[Message] = ()
    """An environment's response to the last call, which the model has not read."""
    error: str | None = None
    """Why the episode has failed, if it has."""
    seconds: float = 0.0
    """How long an episode of several turns has taken."""

    @classmethod
    def of_answer(cls, prompt: NDArray[np.int32], completion: Completion, images: tuple[ImageSpan, ...] = ()) -> Self:
        """Return the trajectory of a single answer to `prompt`, `[length]`."""
        call = ModelCall(prompt, completion, images=images)
        return cls([call], "done" if completion.finish == "stop" else "max_tokens")

    @property
    def finish(self) -> Literal["stop", "length"]:
        """`length` if the episode, or its last turn, was cut off."""
        return "length" if self.ending != "done" else self.calls[-1].completion.finish if self.calls else "stop"

    @property
    def tokens(self) -> list[int]:
        """The sampled ids of all the calls."""
        return [token for call in self.calls for token in call.completion.tokens]

    @property
    def logprobs(self) -> list[float]:
        """The sampler's log-prob of each of `tokens`."""
        return [value for call in self.calls for value in call.completion.logprobs]

    @property
    def versions(self) -> list[int] | None:
        """The version of the weights that sampled each of `tokens`, or None if the weights could not change."""
        return [version for call in self.calls for version in call.completion.versions or ()] or None

    def images(self) -> set[Image]:
        """Return the images that the model has been shown, and any in the last messages."""
        return {*(span.image for call in self.calls for span in call.images), *chat_images(self.last_messages)}

    def prompts(self) -> Iterator[NDArray[np.int32]]:
        """Yield the whole prompt of each call, `[length]`."""
        previous = np.zeros(0, np.int32)
        for call in self.calls:
            yield (prompt := call.prompt(previous))
            previous = np.concatenate([prompt, np.array(call.completion.tokens, np.int32)])

    def branches(self) -> Iterator[Sample]:
        """Yield each call's prompt and answer as one sequence."""
        branch = None
        for call in self.calls:
            yield (branch := call.branch(branch))

    def sample(self, values: Mapping[str, Any] | None = None) -> Sample:
        """Return the training sample, which scores `tokens`. Each of `values` is a scalar or `[scored]`."""
        return Sample.from_branches(self.branches(), values)

    def appended(self) -> tuple[list[int], list[bool]]:
        """Return the ids after the first prompt and their loss mask, if each call has continued the one before."""
        tokens: list[int] = []
        mask: list[bool] = []
        for index, call in enumerate(self.calls):
            observation = call.prompt_tokens.tolist() if index else []
            tokens += observation + call.completion.tokens
            mask += [False] * len(observation) + [True] * len(call.completion.tokens)
        return tokens, mask

    def turn_records(self) -> Iterator[dict[str, Any]]:
        """Yield what is saved of each call."""
        previous_length = 0
        for index, call in enumerate(self.calls):
            yield {
                "kept_messages": call.kept_messages,
                "messages": without_image_data(call.messages),
                "reply": call.reply,
                "reward": self.step_rewards[index] if index < len(self.step_rewards) else None,
                "finish": call.completion.finish,
                "new_branch": call.kept_tokens < previous_length,
                "kept_tokens": call.kept_tokens,
                "prompt_tokens": call.prompt_tokens.tolist(),
                "tokens": call.completion.tokens,
            }
            previous_length = call.kept_tokens + len(call.prompt_tokens) + len(call.completion.tokens)
