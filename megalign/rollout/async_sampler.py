"""Asynchronous rollouts: the servers keep generating while a step is scored and trained on. See docs/async.md."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from megalign.data.prompts import Prompt, group_prompts
from megalign.data.sample import Group
from megalign.generation.remote import RemoteGenerator
from megalign.platform import ranks
from megalign.platform.thread_pool import first_results
from megalign.rollout.episodes.trajectory import Trajectory
from megalign.rollout.prompt_order import Position, PromptOrder
from megalign.rollout.rollout import Answer, Rollout
from megalign.rollout.sampler import TRAINING_STREAM, Sampler


@dataclass(frozen=True)
class _StartedGroup:
    """A prompt whose answers have been started, but not yet taken by a step."""

    prompt: Prompt
    trajectories: Future[list[Trajectory]] | None
    """Only rank 0 has this future."""


@dataclass
class AsyncSampler(Sampler):
    """A sampler that starts the prompts of later batches early, and lets them overtake a slow group."""

    generator: RemoteGenerator
    _: KW_ONLY
    order: PromptOrder
    started: dict[Position, _StartedGroup] = field(default_factory=dict)
    """The groups by their current position in `order`. An earlier position has a group that was started earlier."""
    version: int | None = None
    """The version of the servers' weights, which is the number of steps that had finished at the last refit."""

    def rollout(self, rows: Sequence[Group], step: int, batch: int | None = None) -> tuple[Rollout, dict[str, float]]:
        self.order.forget_before(batch or step)
        return super().rollout(rows, step, batch)

    def extend(
        self, rollout: Rollout, rows: Sequence[Group], step: int, batch: int
    ) -> tuple[Rollout, dict[str, float]]:
        whole, metrics = super().extend(rollout, rows, step, batch)
        return whole, metrics | self._staleness_metrics(whole)

    def close(self) -> None:
        self._drop(list(self.started))
        super().close()

    def _generate_for_step(self, prompts: Sequence[Prompt], step: int, batch: int) -> list[list[Answer]]:
        self._refit()
        # Each step takes at least one batch, so only a group that others overtake can get too old.
        ahead = min(self.settings.max_staleness, self.context.step_counts()[1] - step)
        for number in range(batch, batch + ahead + 1):
            self._start_batch(number)
        own = sorted(position for position in self.started if position[0] == batch)
        if [each.prefix_key() for each in prompts] != [self.started[each].prompt.prefix_key() for each in own]:
            # A user's recipe has changed its rows, which nothing could have started early.
            self._drop(own)
            return super()._generate_for_step(prompts, step, batch)
        with self._timed("generate"):
            return self._take_finished(len(own))

    def _refit(self) -> None:
        if (version := self.context.step_counts()[0]) != self.version:
            with self._timed("refit"):
                self.generator.refit(self.weights(), version)
            self.version = version

    def _start_batch(self, number: int) -> None:
        if (number, 0) in self.started:
            return
        for index, prompt in enumerate(group_prompts(self.order.batch(number))):
            # A prompt has the seed that it has in a synchronous run, wherever it has been moved to.
            seed = self.seed, TRAINING_STREAM, *self.order.origin((number, index))
            future = self.start(prompt, self.settings, seed, self.generator.submit) if ranks.rank() == 0 else None
            self.started[number, index] = _StartedGroup(prompt, future)

    def _take_finished(self, count: int) -> list[list[Answer]]:
        """Wait for the `count` oldest groups, and return their answers.

        If the servers are running out of work first, the oldest finished groups overtake the unfinished ones. They move
        to the first `count` positions, and the others keep their order behind them.
        """
        positions = sorted(self.started)
        groups = [self.started[position] for position in positions]
        futures = [group.trajectories for group in groups if group.trajectories]
        enough = None if self.settings.in_order else max(count, len(groups) - math.ceil(count / 2))
        finished = self.generator.wait(first_results(futures, count, enough) if futures else None, self.pause)
        remaining = [index for index in range(len(groups)) if index not in finished]
        self.order.move([positions[index] for index in (*finished, *remaining)], positions)
        for position in positions[:count]:
            del self.started[position]
        self.started |= {position: groups[index] for position, index in zip(positions[count:], remaining, strict=True)}
        return [self.answers(groups[index].prompt, trajectories) for index, trajectories in finished.items()]

    def _drop(self, positions: Sequence[Position]) -> None:
        for position in positions:
            if future := self.started.pop(position).trajectories:
                future.cancel()

    def _staleness_metrics(self, rollout: Rollout) -> dict[str, float]:
        versions = [each for group in rollout.answers for answer in group for each in answer.trajectory.versions or ()]
        staleness = self.context.step_counts()[0] - np.array(versions)
        within = staleness[staleness <= self.settings.max_staleness]
        metrics = {"staleness": int(within.max()), "mean_staleness": float(within.mean())} if within.size else {}
        return metrics | ({"stale_tokens": 1 - within.size / staleness.size} if versions else {})
