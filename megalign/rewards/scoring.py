"""Score groups of answers with every configured reward. The prompts are divided among the ranks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from megalign.data.images.parts import image_parts
from megalign.data.prompts import Prompt
from megalign.data.readers.gym_tasks import check_installed
from megalign.errors import RewardError, RolloutError, UserError, WorkerError
from megalign.hf.families import VISION_FAMILIES
from megalign.platform import ranks
from megalign.rewards.classifier import ClassifierReward
from megalign.rewards.columns import check_gym_row, gold_answer, ground_truth, routed_rewards
from megalign.rewards.function import FunctionReward
from megalign.rewards.judge import JudgeReward
from megalign.rewards.pending import PendingScores, Result
from megalign.rewards.remote import RemoteReward
from megalign.rewards.settings import RewardSource
from megalign.rewards.tool_augmented import ToolAugmentedReward
from megalign.rewards.vision_classifier import VisionClassifierReward
from megalign.run_context import RunContext
from megalign.tools.responses import Response, as_response

MAX_SCORE_MAGNITUDE = 1e30
"""The limit on a weighted score's magnitude, which keeps it well within fp32, the precision of the loss."""
MAX_SKIPPED_BATCHES, MAX_SKIPPED_PROMPTS = 3, 32
"""A run stops once it has skipped this many whole batches in a row, if they held at least this many prompts."""


class Scorer(Protocol):
    """The interface of one reward source."""

    @property
    def ignored_images(self) -> str | None:
        """The reason why the reward reads a prompt without its images, or None if it does not. Call `start` first."""

    def start(self) -> None:
        """Load the reward, or raise an error that says why it cannot be loaded."""

    def submit(self, prompt: Prompt, completions: Sequence[str]) -> PendingScores[Any]:
        """Start scoring one prompt's answers."""

    def offload(self) -> None:
        """Free the reward's GPU memory until the next `submit`."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Score:
    """The rewards of one answer."""

    total: float
    """The weighted sum of all the rewards."""
    parts: dict[str, float]
    """Each reward's unweighted score, keyed by its name. A reward that does not apply to the answer is left out."""
    acc: float | None = None
    """Whether the answer is right, as 1 or 0, according to the first reward that says so. None if no reward does."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The other numbers that rewards have returned in a dict, keyed `REWARD/KEY`. Answers may differ in their keys."""
    texts: dict[str, str] = field(default_factory=dict)
    """The values in those dicts that are not numbers, such as verl's `pred`, with keys of the same form."""

    def adding(self, name: str, reward: float | None) -> Self:
        """Return the score with one more reward, of weight 1. A reward of None changes nothing."""
        return self if reward is None else replace(self, total=self.total + reward, parts={name: reward} | self.parts)


def _build_scorer(reward: RewardSource, precision: str, context: RunContext) -> Scorer:
    if reward.kind == "worker":
        return RemoteReward(reward, context)
    if reward.kind == "judge":
        return JudgeReward(reward, context)
    if reward.kind != "classifier":
        return FunctionReward(reward)
    classifier = ClassifierReward(reward, precision)
    if classifier.reward_head.trace:
        return ToolAugmentedReward(reward, precision)
    return VisionClassifierReward(reward, precision) if classifier.config.model_type in VISION_FAMILIES else classifier


def _start(reward: RewardSource, scorer: Scorer) -> None:
    try:
        scorer.start()
    except RewardError as error:
        raise UserError(f"reward {reward.title} {error}") from None


def check_rewards(rewards: Sequence[RewardSource], prompts: Iterable[Prompt]) -> None:
    """Raise `UserError` for any problem with the rewards that can be found before weights are loaded."""
    functions: dict[int, FunctionReward] = {}
    for index, reward in enumerate(rewards):
        with closing(_build_scorer(reward, "fp32", RunContext())) as scorer:
            if reward.kind == "function" and isinstance(scorer, FunctionReward):
                _start(reward, scorer)
                functions[index] = scorer
            elif reward.kind == "reasoning-gym":
                check_installed()
            elif isinstance(scorer, ToolAugmentedReward):
                scorer.toolbox.schemas()
    reads_rows = any(each.data_source or each.column or each.kind in ("math", "reasoning-gym") for each in rewards)
    if reads_rows or any(function.signature.form != "positional" for function in functions.values()):
        _check_rows(rewards, functions, prompts)


def _check_rows(
    rewards: Sequence[RewardSource], functions: dict[int, FunctionReward], prompts: Iterable[Prompt]
) -> None:
    """Refuse the first row that no reward is routed to, or that lacks a field which one of its rewards needs."""
    unseen = {index: name for index, each in functions.items() if (name := each.signature.ambiguous)}
    for prompt in prompts:
        for index in routed_rewards(rewards, prompt):
            reward, function = rewards[index], functions.get(index)
            if reward.kind == "math":
                gold_answer(prompt, reward)
            elif reward.kind == "reasoning-gym":
                check_gym_row(prompt)
            elif reward.kind == "judge":
                ground_truth(prompt, reward, required=bool(reward.column))
            elif function and function.signature.form.startswith("verl"):
                function.verl_fields(prompt)
            for column in function.required_columns if function else ():
                if column not in prompt.row_with_nulls:
                    raise prompt.location.error(
                        f"reward {reward.title} has the parameter {column!r}, but the row has only the columns "
                        f"{', '.join(prompt.row)}. A parameter that takes the whole rows must be called `rows`"
                    )
            if index in unseen and unseen[index] in prompt.row_with_nulls:
                del unseen[index]
    for index, name in unseen.items():
        raise UserError(
            f"reward {rewards[index].title} has the parameter {name!r}, but no row has that column. A parameter that "
            "takes the whole rows must be called `rows`"
        )


def _combine(results: Sequence[tuple[RewardSource, Result]], has_several: bool) -> Score:
    """Return one answer's score from what each reward gave it. With several rewards, each one's `acc` is logged too."""
    acc = None
    parts: dict[str, float] = {}
    logged: dict[str, Any] = {}
    for reward, result in results:
        if result is not None:
            values = dict(result) if isinstance(result, dict) else {"score": result}
            parts[reward.title] = values.pop("score")
            acc = values.get("acc") if acc is None else acc
            logged |= {f"{reward.title}/{key}": value for key, value in values.items() if key != "acc" or has_several}
    total = sum((reward.weight * parts[reward.title] for reward, result in results if result is not None), 0.0)
    texts = {key: value for key, value in logged.items() if isinstance(value, str)}
    return Score(total, parts, acc, {key: value for key, value in logged.items() if key not in texts}, texts)


class Rewards:
    """All of a run's rewards. Each is called once per prompt, so its failures do not depend on the parallel layout."""

    def __init__(self, rewards: Sequence[RewardSource], precision: str, context: RunContext) -> None:
        self.context = context
        self.sources = [(reward, _build_scorer(reward, precision, context)) for reward in rewards]
        self.skipped_batches: list[int] = []
        """The size of each batch since the last one in which any prompt was scored."""
        self.has_warned_of_none = False
        self.warned_of_images: set[int] = set()

    def start(self) -> None:
        for reward, scorer in self.sources:
            _start(reward, scorer)

    def close(self) -> None:
        for _, scorer in self.sources:
            scorer.close()

    def score(self, prompts: Sequence[Prompt], answers: Sequence[Sequence[Response | str]]) -> list[list[Score] | str]:
        """Return, for each prompt, its answers' scores or the reason why it was skipped. All ranks get all results."""
        if not self.sources:
            return [[Score(0.0, {}) for _ in group] for group in answers]
        self._warn_of_ignored_images(prompts)
        local_indices = range(ranks.rank(), len(prompts), ranks.world_size())
        results: dict[int, list[Score] | str] = {}
        failures: list[RolloutError] = []

        def work() -> Iterator[float]:
            calls = [self._submit(prompts[index], list(map(as_response, answers[index]))) for index in local_indices]
            for index, waits in zip(local_indices, calls, strict=True):
                for _, pending in waits:
                    yield from pending.poll()
                try:
                    results[index] = self._collect(waits, prompts[index], len(answers[index]))
                except RolloutError as error:
                    failures.append(error)
                yield 0.0

        def check_failures(seconds_waited: float) -> None:
            if failure := next((each for part in ranks.gather(failures) for each in part), None):
                raise failure
            self.context.check_stop_while_waiting(seconds_waited)

        ranks.wait_in_lockstep(work(), check_failures)
        for _, scorer in self.sources:
            scorer.offload()
        gathered = {index: result for part in ranks.gather(results) for index, result in part.items()}
        ordered = [gathered[index] for index in range(len(prompts))]
        self._check_not_all_skipped(ordered)
        self._warn_of_unscored(prompts, ordered)
        return ordered

    def _submit(self, prompt: Prompt, responses: list[Response]) -> list[tuple[RewardSource, PendingScores[Any]]]:
        """Start each reward that applies to a prompt."""
        waits: list[tuple[RewardSource, PendingScores[Any]]] = []
        for index in routed_rewards([reward for reward, _ in self.sources], prompt):
            reward, scorer = self.sources[index]
            strip = reward.strip_reasoning or reward.kind in ("math", "reasoning-gym")
            completions = [each.final_answer if strip else each.completion for each in responses]
            if isinstance(scorer, FunctionReward):
                waits.append((reward, scorer.submit(prompt, completions, responses, self.context.step_counts())))
            else:
                waits.append((reward, scorer.submit(prompt, completions)))
        return waits

    def _warn_of_ignored_images(self, prompts: Sequence[Prompt]) -> None:
        for prompt in (each for each in prompts if image_parts(each.chat)):
            for index in routed_rewards([reward for reward, _ in self.sources], prompt):
                reward, scorer = self.sources[index]
                if scorer.ignored_images and index not in self.warned_of_images:
                    self.warned_of_images.add(index)
                    self.context.print(
                        f"warning: reward {reward.title} scores the text without its images, because "
                        f"{scorer.ignored_images}: first at {prompt.location}"
                    )

    def _warn_of_unscored(self, prompts: Sequence[Prompt], results: list[list[Score] | str]) -> None:
        for prompt, scores in zip(prompts, results, strict=True):
            is_unscored = not isinstance(scores, str) and any(not score.parts for score in scores)
            if is_unscored and not self.has_warned_of_none:
                self.has_warned_of_none = True
                self.context.print(
                    f"warning: an answer for which every reward returns None scores 0: first at {prompt.location}"
                )

    def _check_not_all_skipped(self, results: list[list[Score] | str]) -> None:
        """Stop a run whose rewards keep failing on every prompt, such as a function that calls a dead server."""
        all_skipped = results and all(isinstance(result, str) for result in results)
        self.skipped_batches = [*self.skipped_batches, len(results)] if all_skipped else []
        count = sum(self.skipped_batches)
        if len(self.skipped_batches) >= MAX_SKIPPED_BATCHES and count >= MAX_SKIPPED_PROMPTS:
            raise RolloutError(f"the last {count} prompts were all skipped, the latest because {results[-1]}")

    def _collect(
        self, waits: list[tuple[RewardSource, PendingScores[Any]]], prompt: Prompt, count: int
    ) -> list[Score] | str:
        """Wait for each reward's `count` scores of one prompt and combine them, or return why the prompt is skipped."""
        columns = []
        skipped = None
        for reward, wait in waits:
            try:
                results = wait()
                columns.append((reward, results))
                if len(results) != count:
                    raise RewardError(f"returned {len(results)} scores for {count} completions")
                scores = [each["score"] if isinstance(each, dict) else each for each in results if each is not None]
                if invalid := [score for score in scores if not abs(score * reward.weight) < MAX_SCORE_MAGNITUDE]:
                    raise RewardError(
                        f"returned {invalid[0]}, which is {'too large' if math.isfinite(invalid[0]) else 'not finite'}"
                    )
            except RewardError as error:
                skipped = f"reward {reward.title} {error}, on the prompt of {prompt.location}"
                if reward.on_error == "stop":
                    advice = "With rewards.on_error=skip, such prompts are counted and left out"
                    raise RewardError(f"{skipped}. {advice}") from None
            except WorkerError as error:
                raise WorkerError(f"reward {reward.title}: {error}. Run the same command to resume") from None
        if skipped:
            return skipped
        has_several = len(self.sources) > 1
        return [
            _combine([(reward, results[index]) for reward, results in columns], has_several) for index in range(count)
        ]
