"""The interface that a user's environment implements."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StepResult:
    """An environment's response to one of the model's turns."""

    messages: Sequence[dict[str, Any]] = field(default_factory=list)
    """The messages that the model reads next, such as `{"role": "user", "content": "Higher."}`.

    A content may also be a list of parts, with images such as `{"type": "image", "image": PILLOW_IMAGE}`.
    """
    reward: float = 0.0
    """The reward of this step. An episode's reward is the sum of its steps' rewards."""
    done: bool = False
    """Whether the episode has ended."""


class Environment(ABC):
    """A task of several turns. Each episode has its own instance, which is created without arguments.

    Any of the methods may be `async`.
    """

    tools: list[dict[str, Any]] | None = None
    """The schemas of the tools that the model is offered, in OpenAI's format. By default, the row's `tools`.

    They are read after `reset`, which may therefore set them.
    """

    @abstractmethod
    def reset(self, row: dict[str, Any]) -> list[dict[str, Any]] | Awaitable[list[dict[str, Any]]]:
        """Start an episode from a row of the data, and return the opening messages."""

    @abstractmethod
    def step(self, message: dict[str, Any]) -> StepResult | Awaitable[StepResult]:
        """Respond to the assistant's message, which has `content`, and maybe `reasoning_content` and `tool_calls`."""

    def close(self) -> Awaitable[None] | None:  # noqa: B027
        """Release whatever the episode holds. This is called however the episode has ended."""
