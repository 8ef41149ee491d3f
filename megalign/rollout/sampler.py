"""Turn prompts into scored answers: refit the generator, generate, release its memory, and score."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from megalign.data.chat import ChatEncoder
from megalign.data.prompts import Prompt, group_prompts
from megalign.data.sample import Group, Sample
from megalign.errors import RolloutError
from megalign.generation.generator import Completion, Generator, Request, RequestQueue, Submit, images_argument
from megalign.generation.settings import Sampling
from megalign.platform import ranks
from megalign.rewards.scoring import MAX_SKIPPED_BATCHES, MAX_SKIPPED_PROMPTS, Rewards, Score
from megalign.rollout.episodes.runner import EpisodeRunner
from megalign.rollout.episodes.trajectory import Trajectory
from megalign.rollout.rollout import Answer, Rollout, means
from megalign.rollout.settings import RolloutSettings
from megalign.run_context import RunContext
from megalign.settings import narrow_to
from megalign.tools.responses import CONTEXT_TOKENS, Response, ResponseParser

# Each of these is part of the random seed, so that training, evaluation and rounds draw independent numbers.
TRAINING_STREAM = 1
EVALUATION_STREAM = 2
ROUND = 3


@dataclass
class Sampler:
    """The producer of an online method's rollouts.

    Every rank makes the same calls. An answer's random numbers depend on the seed and on its index in the rollout, not
    on the rank that generates it.
    """

    settings: RolloutSettings
    generator: Generator
    weights: Callable[[], Iterable[tuple[str, Tensor]]]
    """A function that streams the policy's current weights."""
    encoder: ChatEncoder
    rewards: Rewards
    seed: int
    context: RunContext
    episodes: EpisodeRunner | None = None
    """The scheduler of episodes with several turns. Only rank 0 has one."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The timings of the current step's rollout."""
    failed_batches: list[int] = field(default_factory=list)
    """The sizes, in episodes, of the latest consecutive batches in which no episode could be trained on."""

    @cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.encoder.tokenizer)

    def rollout(self, rows: Sequence[Group], step: int, batch: int | None = None) -> tuple[Rollout, dict[str, float]]:
        """Generate and score the answers of a training step. Return the rollout and its metrics.

        `batch` is the number of the batch that `rows` are. It is `step`, unless dynamic sampling has read ahead.
        """
        self.metrics = {"refit_seconds": 0.0}
        return self.extend(Rollout([]), rows, step, batch or step)

    def extend(
        self, rollout: Rollout, rows: Sequence[Group], step: int, batch: int
    ) -> tuple[Rollout, dict[str, float]]:
        """Sample a further batch of prompts for a step's rollout. Return the whole rollout and its metrics."""
        added = self._score_answers(self._generate_for_step(group_prompts(rows), step, batch))
        whole = replace(added, answers=rollout.answers + added.answers)
        return whole, means(whole.sums()) | whole.source_metrics() | self.metrics

    def prefetch(self, rows: Sequence[Group]) -> None:
        """Start to decode the images of a later step's prompts. Any thread may call this."""
        if any(images := [prompt.images for prompt in group_prompts(rows)]):
            self.generator.prefetch(images)

    def save(self, rollout: Rollout, step: int, trained: Sequence[Sample] = ()) -> None:
        """Write a step's answers if that is due, with the advantages of its `trained` samples."""
        if self.settings.save_every and step % self.settings.save_every == 0:
            self.context.save_thumbnails(rollout.images())
            self.context.save_rollout(step, rollout.json_lines(trained))

    def evaluate(self, rows: Sequence[Group], name: str, start: int) -> Rollout:
        """Generate and score answers to `rows`, which begin at row `start` of the evaluation set `name`.

        Every evaluation uses the same random numbers, so that its results are comparable across steps.
        """
        key = EVALUATION_STREAM, zlib.crc32(name.encode()), start
        return self._score_answers(self.generate(group_prompts(rows), self.settings.eval_sampling(name), key))

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, key: Sequence[int]) -> list[list[Answer]]:
        """Return the unscored answers to each prompt. `key` is appended to the run's seed."""
        try:
            self._refit()
            with self._timed("generate"):
                groups = self._trajectories(prompts, sampling, [self.seed, *key])
        finally:
            self.generator.release()
        return [self.answers(prompt, group) for prompt, group in zip(prompts, groups, strict=True)]

    def start(
        self, prompt: Prompt, sampling: Sampling, seed: Sequence[int], submit: Submit
    ) -> Future[list[Trajectory]]:
        """On rank 0, start to generate the answers to one prompt, which `seed` identifies, and return at once.

        The answers may take any number of steps. Cancelling the future drops them.
        """
        if self.episodes:
            return self.episodes.start(prompt, sampling, seed, submit)
        request = Request(prompt.tokens.tolist(), narrow_to(sampling, Sampling), tuple(seed), images=prompt.images)
        completions = submit(request)
        trajectories = Future[list[Trajectory]]()

        def finish(done: Future[list[Completion]]) -> None:
            with suppress(InvalidStateError):
                if done.cancelled():
                    trajectories.cancel()
                elif error := done.exception():
                    trajectories.set_exception(error)
                else:
                    trajectories.set_result(_single_answers(prompt, done.result()))

        trajectories.add_done_callback(lambda _: completions.cancel())
        completions.add_done_callback(finish)
        return trajectories

    def answers(self, prompt: Prompt, trajectories: Sequence[Trajectory]) -> list[Answer]:
        """Return the unscored answers of a prompt's trajectories, with their text."""
        if not prompt.chat and (first := next((each.calls[0] for each in trajectories if each.calls), None)):
            # The row has no prompt of its own, so rewards read the one that the environment or the agent has made.
            prompt = prompt.with_chat(list(first.messages))
        return [Answer(prompt, trajectory, self._response(trajectory)) for trajectory in trajectories]

    def pause(self) -> None:
        """Check for a stop while answers are generated. All ranks call this together."""
        self.context.check_stop_while_waiting(self.episodes.longest_wait() if self.episodes else 0.0)

    def close(self) -> None:
        if self.episodes:
            self.episodes.close()

    def _generate_for_step(self, prompts: Sequence[Prompt], step: int, batch: int) -> list[list[Answer]]:
        return self.generate(prompts, self.settings, (TRAINING_STREAM, batch))

    def _refit(self) -> None:
        with self._timed("refit"):
            self.generator.refit(self.weights())

    def _trajectories(self, prompts: Sequence[Prompt], sampling: Sampling, seed: list[int]) -> list[list[Trajectory]]:
        if self.settings.multi_turn:
            return self._run_episodes(prompts, sampling, seed)
        ids, images = [prompt.tokens.tolist() for prompt in prompts], images_argument([each.images for each in prompts])
        groups = self.generator.generate(ids, narrow_to(sampling, Sampling), seed, self.context.check_stop, **images)
        return [_single_answers(prompt, group) for prompt, group in zip(prompts, groups, strict=True)]

    def _run_episodes(self, prompts: Sequence[Prompt], sampling: Sampling, seed: list[int]) -> list[list[Trajectory]]:
        """Run the episodes in the background on rank 0, while all ranks answer their model calls."""
        if not self.episodes:
            self.generator.serve(None, self.pause)
            return ranks.await_rank_0(None)
        requests = RequestQueue()
        groups = self.episodes.start_all(prompts, sampling, seed, requests.submit)
        groups.add_done_callback(lambda _: requests.close())
        try:
            self.generator.serve(requests, self.pause)
            return ranks.await_rank_0(groups)
        finally:
            groups.cancel()

    def _response(self, trajectory: Trajectory) -> Response:
        if not trajectory.calls:
            return Response("", "", "")
        tokens = trajectory.appended()[0] if self.settings.tools else trajectory.tokens
        ends = [prompt[-CONTEXT_TOKENS:].tolist() for prompt in trajectory.prompts()]
        turns = [(end, call.completion) for end, call in zip(ends, trajectory.calls, strict=True)]
        return self.parser.parse_turns(turns, tokens)

    def score(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[Response]]) -> list[list[Score] | None]:
        """Return the scores of each prompt's `answers`, or None if it was skipped because a reward failed."""
        with self._timed("reward"):
            results = self.rewards.score(prompts, answers)
        if reasons := [result for result in results if isinstance(result, str)]:
            self.context.print(
                f"warning: {len(reasons)} of {len(prompts)} prompts are skipped; the first because {reasons[0]}"
            )
        return [None if isinstance(result, str) else result for result in results]

    def _score_answers(self, groups: list[list[Answer]]) -> Rollout:
        """Score the answers whose episodes have not failed, and add any reward of their environment or agent."""
        settings = self.settings
        self._check_episodes([answer for group in groups for answer in group])
        usable = [answers for group in groups if (answers := [each for each in group if not each.trajectory.error])]
        results = self.score([group[0].prompt for group in usable], [[a.response for a in group] for group in usable])
        scores = {
            id(answer): score.adding(settings.user_code_kind, answer.trajectory.reward)
            for group, group_scores in zip(usable, results, strict=True)
            for answer, score in zip(group, group_scores or (), strict=False)
        }
        names = [settings.user_code_kind] if settings.user_code else []
        return Rollout(
            [[replace(answer, score=scores.get(id(answer))) for answer in group] for group in groups],
            settings.user_code_kind if settings.user_code else "tools" if settings.tools else None,
            (*names, *(reward.title for reward, _ in self.rewards.sources)),
        )

    def _check_episodes(self, answers: list[Answer]) -> None:
        """Warn of the episodes that cannot be trained on, and stop a run in which there keep being no others."""
        unusable = [answer for answer in answers if not answer.is_trainable]
        self.failed_batches = [*self.failed_batches, len(answers)] if len(unusable) == len(answers) else []
        if not unusable:
            return
        first, count = unusable[0], sum(self.failed_batches)
        reason = first.trajectory.error or (
            f"it ended ({first.trajectory.ending}) before the model had answered, on the row of {first.prompt.location}"
        )
        if len(self.failed_batches) >= MAX_SKIPPED_BATCHES and count >= MAX_SKIPPED_PROMPTS:
            raise RolloutError(f"the last {count} episodes were all skipped, one of them because {reason}")
        self.context.print(
            f"warning: {len(unusable)} of {len(answers)} episodes are skipped; the first because {reason}"
        )

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.metrics[f"{stage}_seconds"] = self.metrics.get(f"{stage}_seconds", 0) + time.perf_counter() - started


def _single_answers(prompt: Prompt, completions: Sequence[Completion]) -> list[Trajectory]:
    return [Trajectory.of_answer(prompt.tokens, completion, prompt.images) for completion in completions]
