"""A batch of prompts with their scored answers, and its conversion to training samples, metrics and saved lines."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal, Self

from megalign.data.images.image import Image
from megalign.data.images.parts import without_image_data
from megalign.data.prompts import Prompt
from megalign.data.sample import Group, Sample
from megalign.rewards.scoring import Score
from megalign.rollout.episodes.trajectory import ENDINGS, Trajectory
from megalign.tools.responses import Response

# A metric that only some answers have is averaged over those. These prefixes mark the sums that count them.
COUNT = "count:"
MISSING = "missing:"
ENDED = "ended/"
"""The prefix of the metrics that give the fraction of the episodes which have ended in each way."""
ESCAPED_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
"""The characters that `json.dumps` leaves as they are, but at which `str.splitlines` would split a saved line."""


@dataclass(frozen=True)
class Answer:
    """One answer to a prompt, which may be a whole episode, as token ids and as text, with its score."""

    prompt: Prompt
    trajectory: Trajectory
    response: Response
    score: Score | None = None
    """The answer's rewards. This is None before scoring, if its prompt was skipped, and if its episode has failed."""

    @property
    def text(self) -> str:
        return self.response.completion

    @property
    def cut_off(self) -> bool:
        """Whether the answer was truncated before it could finish."""
        return self.trajectory.finish == "length"

    @property
    def is_trainable(self) -> bool:
        """Whether the model has written anything, in an episode that has not failed."""
        return bool(self.trajectory.calls) and not self.trajectory.error

    def sample(self, index: int = 0) -> Sample:
        """Return a training sample of the ids exactly as sampled. The loss covers only the model's own tokens.

        `index` is the answer's index in its rollout, by which its advantage is found again.
        """
        values = {"sampler_logprobs": self.trajectory.logprobs, "cut_off": self.cut_off, "characters": len(self.text)}
        values |= {"reward": self.score.total if self.score else 0, "answer_index": index}
        if self.score and self.score.acc is not None:
            values["acc"] = self.score.acc
        if versions := self.trajectory.versions:
            values["versions"] = versions
        return self.trajectory.sample(values)


@dataclass(frozen=True)
class Rollout:
    """The scored answers to the prompts of one step, or of one part of an evaluation."""

    answers: list[list[Answer]]
    """One list of answers per prompt."""
    episodes_with: Literal["tools", "environment", "agent"] | None = None
    """What has answered the model's turns, if an answer may have several."""
    reward_names: tuple[str, ...] = ()
    """The names of all the run's rewards, whether or not they apply to these answers."""

    def by_prompt(self) -> list[Self]:
        """Return a rollout for each prompt, from which that prompt's own metrics can be computed."""
        return [replace(self, answers=[group]) for group in self.answers]

    def groups(self) -> list[Group]:
        """Return one group of training samples per prompt, leaving out the prompts and episodes that were skipped."""
        index = count()
        numbered = [[(next(index), answer) for answer in group] for group in self.answers]
        groups: list[Group] = [
            [answer.sample(number) for number, answer in group if answer.score and answer.is_trainable]
            for group in numbered
        ]
        return [group for group in groups if group]

    def samples(self) -> list[Sample]:
        """Return a training sample for every answer that can be trained on, whether or not it was scored."""
        return [answer.sample(index) for index, answer in enumerate(self._all_answers()) if answer.is_trainable]

    def sums(self, passing: float | None = None) -> dict[str, float]:
        """Return metric sums, which can be added over the batches of a set and then passed to `means`.

        If `passing` is given, also count the right answers, for `mean@k` and `pass@k`. An answer's `acc` says whether
        it is right. One without `acc` needs a reward of at least `passing`.
        """
        answers = self._all_answers()
        scored = [[answer.score for answer in group if answer.score] for group in self.answers]
        scores = [score for group in scored for score in group]
        sums: dict[str, float] = {
            "answers": len(answers),
            "scores": len(scores),
            "reward": sum(score.total for score in scores),
            "length": sum(len(answer.trajectory.tokens) for answer in answers),
            "cut_off": sum(answer.cut_off for answer in answers),
            "skipped_prompts": scored.count([]),
        }
        if self.episodes_with:
            sums["turns"] = sum(len(answer.trajectory.calls) for answer in answers)
            sums |= {f"{ENDED}{name}": sum(each.trajectory.ending == name for each in answers) for name in ENDINGS}
        if self.episodes_with == "tools":
            sums["tool_rounds"] = sum(len(answer.trajectory.calls[1:]) for answer in answers)
        if not self.reward_names:
            return {name: value for name, value in sums.items() if name not in ("reward", "skipped_prompts")}
        sums |= self._reward_sums(scored)
        if passing is not None:
            k = len(self.answers[0])
            right = [[_is_right(score, passing) for score in group] for group in scored]
            sums |= {f"mean@{k}": sum(map(sum, right)), f"pass@{k}": sum(len(group) for group in right if any(group))}
        return sums

    def source_metrics(self) -> dict[str, float]:
        """Return the mean reward and `acc` of each `data_source`, as `source/SOURCE/reward` and `source/SOURCE/acc`."""
        by_source = defaultdict[str, list[list[Answer]]](list)
        for group in self.answers:
            if source := group[0].prompt.data_source:
                by_source[source].append(group)
        return {
            f"source/{source}/{name}": value
            for source, groups in by_source.items()
            for name, value in means(replace(self, answers=groups).sums()).items()
            if name in ("reward", "acc")
        }

    def records(self, trained: Iterable[Sample] = ()) -> Iterator[dict[str, Any]]:
        """Yield what is saved of each answer. Only those among the `trained` samples have an advantage."""
        advantages = {
            int(sample.values["answer_index"]): float(sample.values["advantages"].mean(dtype=float))
            for sample in trained
            if {"answer_index", "advantages"} <= sample.values.keys()
        }
        for index, answer in enumerate(self._all_answers()):
            score = answer.score
            record: dict[str, Any] = {
                "row": answer.prompt.row_number,
                "prompt": answer.prompt.text,
                "completion": answer.text,
                "reward": score and score.total,
                "rewards": score and score.parts,
                "advantage": advantages.get(index),
                "finish": answer.trajectory.finish,
                "tokens": answer.trajectory.tokens,
            }
            optional = {
                "data_source": answer.prompt.data_source,
                "images": [span.image.digest.hex() for span in answer.prompt.images] or None,
                "acc": score and score.acc,
                "metrics": (score and score.metrics | score.texts) or None,
                "versions": answer.trajectory.versions,
            }
            record |= {key: value for key, value in optional.items() if value is not None}
            if answer.response.reasoning:
                record |= {"reasoning": answer.response.reasoning, "final_answer": answer.response.final_answer}
            yield record | self._episode_record(answer.trajectory)

    def images(self) -> set[Image]:
        """Return the images that the `records` name by their hashes."""
        answers = self._all_answers()
        in_prompts = {span.image for answer in answers for span in answer.prompt.images}
        return in_prompts.union(*(answer.trajectory.images() for answer in answers))

    def json_lines(self, trained: Iterable[Sample] = ()) -> Iterator[str]:
        """Yield the `records` as lines of `rollouts/step_N.jsonl`."""
        for record in self.records(trained):
            line = json.dumps(record, ensure_ascii=False).translate(ESCAPED_LINE_BREAKS)
            # The arguments of a tool call may spell half of a surrogate pair, which no file can hold.
            yield line.encode(errors="replace").decode() + "\n"

    def _all_answers(self) -> list[Answer]:
        return [answer for group in self.answers for answer in group]

    def _episode_record(self, trajectory: Trajectory) -> dict[str, Any]:
        """Return what is saved only of an answer that may have several turns."""
        if not self.episodes_with:
            return {}
        record: dict[str, Any] = {"ending": trajectory.ending, "error": trajectory.error}
        if self.episodes_with == "tools":
            tokens, mask = trajectory.appended()
            observations = [[message["content"] for message in call.messages] for call in trajectory.calls[1:]]
            record |= {"tokens": tokens, "mask": list(map(int, mask)), "observations": observations}
        return record | {
            "turns": list(trajectory.turn_records()),
            "last_messages": without_image_data(trajectory.last_messages),
        }

    def _reward_sums(self, groups: list[list[Score]]) -> dict[str, float]:
        """Return the sums and counts of each reward, of `acc`, of the rewards' other keys and of `mixed_groups`."""
        sums = defaultdict[str, float](float)

        def add(name: str, value: float) -> None:
            sums[name] += value
            sums[COUNT + name] += 1

        for group in groups:
            if len(group) > 1:
                add("mixed_groups", len({score.total for score in group}) > 1)
            for score in group:
                if score.acc is not None:
                    add("acc", score.acc)
                for name, value in score.metrics.items():
                    add(f"reward/{name}", value)
                for name in self.reward_names if len(self.reward_names) > 1 else ():
                    sums[f"reward/{name}"] += score.parts.get(name, 0)
                    sums[f"{MISSING}reward/{name}"] += name not in score.parts
        return sums


def _is_right(score: Score, passing: float) -> bool:
    return score.total >= passing if score.acc is None else score.acc >= 1


def denominators(sums: dict[str, float]) -> dict[str, float | None]:
    """Return what each metric in the result of `Rollout.sums` is divided by, or None for a plain count."""
    fixed: dict[str, float | None] = {"skipped_prompts": None, "loss": sums["length"]}
    fixed |= dict.fromkeys(
        ("length", "cut_off", "tool_rounds", "turns", *(ENDED + name for name in ENDINGS)), sums["answers"]
    )
    return {
        name: fixed.get(name, sums.get(COUNT + name, sums["scores"] - sums.get(MISSING + name, 0)))
        for name in sums
        if name not in ("answers", "scores") and not name.startswith((COUNT, MISSING))
    }


def means(sums: dict[str, float]) -> dict[str, float]:
    """Turn the result of `Rollout.sums` into metrics, by dividing each sum by its count. A mean of nothing is NaN."""
    return {name: sums[name] / (1 if by is None else by or math.nan) for name, by in denominators(sums).items()}
