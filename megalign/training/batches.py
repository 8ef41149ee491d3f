"""Read and pack the next step's rows on a thread while the current step runs."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from megalign.data.sample import Group
from megalign.platform.thread_pool import DaemonThreadPool
from megalign.recipes.recipe import Recipe
from megalign.rollout.sampler import Sampler
from megalign.training.job import Job

if TYPE_CHECKING:
    from megalign.engine.engine import Engine

CLOSE_SECONDS = 10
"""How long a run that stops waits for the thread, which may be about to read the reference cache."""


class BatchLoader:
    """The source of each step's rows, which always works one step ahead."""

    def __init__(self, job: Job, engine: "Engine", recipe: Recipe, sampler: Sampler | None = None) -> None:
        self.job, self.engine, self.recipe, self.sampler = job, engine, recipe, sampler
        self.thread = DaemonThreadPool()
        self.next_batch: Future[Sequence[Group]] | None = None

    def get(self, step: int) -> Sequence[Group]:
        """Return a step's rows. The steps must be asked for in order."""
        rows = self.next_batch.result() if self.next_batch else self._read(step)
        self.next_batch = self.thread.submit(self._read, step + 1) if step < self.job.steps else None
        return rows

    def close(self) -> None:
        self.thread.close(CLOSE_SECONDS)

    def _read(self, step: int) -> Sequence[Group]:
        rows = self.job.batch(step)
        # An online method's rows are prompts, and its samples do not exist yet.
        if not self.job.run.online:
            self.engine.prefetch(rows)
            self.recipe.prefetch(rows)
        elif self.sampler:
            self.sampler.prefetch(rows)
        return rows
