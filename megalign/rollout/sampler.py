"""From prompts to scored answers: refit, generate, release, score."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import Tensor

from megalign.data.chat import ChatEncoder
from megalign.data.prompts import Prompt, prompts_of
from megalign.data.sample import Group
from megalign.rollout.generator import Generator
from megalign.rollout.rewards import Rewards, Score
from megalign.rollout.rollout import Answer, Rollout, means
from megalign.rollout.settings import RolloutSettings, Sampling

TRAINING, EVALUATION, ROUND = 1, 2, 3


@dataclass
class Sampler:
    """Every rank makes the same calls. An answer's random numbers depend on its key and its place, not on its rank."""

    settings: RolloutSettings
    generator: Generator
    weights: Callable[[], Iterable[tuple[str, Tensor]]]
    encoder: ChatEncoder
    rewards: Rewards
    seed: int
    pause: Callable[[], None]
    """Raises on every rank if the run has to stop."""
    say: Callable[[str], None]
    keep: Callable[[int, Iterable[str]], None]
    """Takes a step's number and the lines of its rollout."""
    seconds: dict[str, float] = field(default_factory=dict)

    def roll(self, rows: Sequence[Group], step: int) -> tuple[Rollout, dict[str, float]]:
        """A step's rollout, and its metrics."""
        rollout = self._scored(self.generate(prompts_of(rows), self.settings, (TRAINING, step)))
        if self.settings.save_every and step % self.settings.save_every == 0:
            self.keep(step, rollout.lines())
        return rollout, means(rollout.sums()) | self.seconds

    def evaluate(self, rows: Sequence[Group], name: str, first: int) -> dict[str, float]:
        """The sums of a set's rows from `first` on. Each evaluation draws the same numbers, so that they compare."""
        key = EVALUATION, zlib.crc32(name.encode()), first
        answers = self.generate(prompts_of(rows), self.settings.for_set(name), key)
        return self._scored(answers).sums(self.settings.eval.passing)

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, key: Sequence[int]) -> list[list[Answer]]:
        try:
            with self._timed("refit"):
                self.generator.refit(self.weights())
            with self._timed("generate"):
                tokens = [prompt.tokens.tolist() for prompt in prompts]
                groups = self.generator.generate(tokens, sampling, [self.seed, *key], self.pause)
        finally:
            self.generator.release()
        return [
            [Answer(prompt, each, self.text_of(each.tokens[: -1 if each.finish == "stop" else None])) for each in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]

    def text_of(self, tokens: Sequence[int]) -> str:
        return str(self.encoder.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def score(self, prompts: Sequence[Prompt], texts: Sequence[Sequence[str]]) -> list[list[Score] | None]:
        """None for a prompt that is skipped."""
        with self._timed("reward"):
            results = self.rewards.score(prompts, texts, self.pause)
        if reasons := [result for result in results if isinstance(result, str)]:
            self.say(f"warning: {len(reasons)} of {len(prompts)} prompts are skipped; the first because {reasons[0]}")
        return [None if isinstance(result, str) else result for result in results]

    def _scored(self, groups: list[list[Answer]]) -> Rollout:
        results = self.score([group[0].prompt for group in groups], [[each.text for each in group] for group in groups])
        return Rollout(
            [
                [replace(each, score=score) for each, score in zip(group, scores, strict=True)] if scores else group
                for group, scores in zip(groups, results, strict=True)
            ]
        )

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[f"{stage}_seconds"] = time.perf_counter() - started
