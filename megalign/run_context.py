"""What a long call, such as a rollout, needs from the run that it works for."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from megalign.platform import ranks

if TYPE_CHECKING:
    from megalign.data.images.image import Image


class RunContext:
    """This base class serves work outside a training run: it never stops the work, and it saves nothing."""

    def check_stop(self) -> None:
        """Raise on every rank if the run has to stop. All ranks call it together, between two pieces of work."""

    def check_stop_while_waiting(self, seconds: float) -> None:
        """Check for a stop while a call of a reward or a tool has given no answer for `seconds`."""
        self.check_stop()

    def step_counts(self) -> tuple[int, int]:
        """Return how many steps the run has finished, and how many it has in all."""
        return 0, 0

    def print(self, text: str) -> None:
        """Show a message once, on rank 0. Any thread may call it."""
        if ranks.rank() == 0:
            print(text, flush=True)

    def save_rollout(self, step: int, lines: Iterable[str]) -> None:
        """Store a step's answers, given as lines of JSON. Every rank calls it."""

    def save_thumbnails(self, images: Iterable["Image"]) -> None:
        """Store a small copy of each image of a step's answers, for the report. Every rank calls it."""
