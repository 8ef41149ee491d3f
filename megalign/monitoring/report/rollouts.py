"""Select which of a run's saved answers to show: the best, the worst, and a few whole groups."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path
from typing import Any

from megalign.errors import UserError
from megalign.monitoring.report.episodes import SavedEpisode, parse_episode
from megalign.monitoring.report.json_lines import finite_or_none, read_lines, reporting_read_errors

ANSWERS_SHOWN = 4
GROUPS_SHOWN, GROUP_ANSWERS_SHOWN = 3, 8
MAX_FILES = 32
"""The maximum number of files that are read besides the newest."""
MAX_BYTES = 2**26
"""The budget for those files, whose sizes are estimated from the newest."""
EVALUATION = "evaluation"
ROUND_SCORES = "reward_model_inference_result/result.json"


@dataclass(frozen=True)
class SavedAnswer:
    label: str
    """The step or round of the answer, such as `step 12`."""
    prompt: str
    completion: str
    reward: float
    parts: dict[str, float | None]
    cut_off: bool = False
    row: str = ""
    """The evaluation set, row and data source of the prompt, as far as they were saved."""
    advantage: float | None = None
    acc: float | None = None
    episode: SavedEpisode | None = None
    images: tuple[str, ...] = ()
    """The hash of each image in the prompt."""


@dataclass(frozen=True)
class SavedGroup:
    """Some of the `count` answers to one prompt, from the highest reward to the lowest."""

    count: int
    answers: list[SavedAnswer]


@dataclass(frozen=True)
class BestAndWorst:
    """The answers with the highest and lowest rewards, out of `count` answers."""

    title: str
    count: int
    best: list[SavedAnswer]
    worst: list[SavedAnswer]


def read_best_and_worst(folder: Path, last_step: int) -> list[BestAndWorst]:
    """Return one selection from the newest rollout file, and one from evenly spaced earlier files."""
    files = _answer_files(folder, last_step)
    if not files:
        return []
    *earlier, (label, newest) = files
    with reporting_read_errors(newest):
        count = min(len(earlier), MAX_FILES, max(1, MAX_BYTES // max(1, newest.stat().st_size)))
    spread = [earlier[index * len(earlier) // count] for index in reversed(range(count))]
    unit = label.split()[0]
    title = f"Earlier {unit}s"
    if count < len(earlier):
        title += f" ({count} of the {len(earlier):,} saved, evenly spread)"
    newest_title = label.capitalize() + ("" if label == EVALUATION else ", the newest")
    selections = _select(newest_title, files[-1:]), _select(title, spread)
    return [each for each in selections if each.count]


def read_groups(folder: Path, last_step: int) -> list[SavedGroup]:
    """Return the groups of the newest file whose rewards are furthest apart, since those show what is rewarded."""
    files = _answer_files(folder, last_step)
    answers = filter(None, _read_answers(*files[-1]) if files else [])
    # A group's answers are consecutive. Earlier releases saved no row, so there the prompt alone tells groups apart.
    groups = (
        sorted(group, key=lambda answer: -answer.reward)
        for _, group in groupby(answers, lambda answer: (answer.row, answer.prompt))
    )
    widest = heapq.nlargest(
        GROUPS_SHOWN, (group for group in groups if len(group) > 1), lambda group: group[0].reward - group[-1].reward
    )
    return [SavedGroup(len(group), _evenly_spaced(group)) for group in widest]


def _evenly_spaced(answers: list[SavedAnswer]) -> list[SavedAnswer]:
    """Return as many answers as are shown, which include the first and the last."""
    count = min(len(answers), GROUP_ANSWERS_SHOWN)
    return [answers[index * (len(answers) - 1) // (count - 1)] for index in range(count)]


def _answer_files(folder: Path, last_step: int) -> list[tuple[str, Path]]:
    """Return the label and path of each file of answers, from the oldest: of steps, of rounds or of `megalign eval`."""
    evaluation = folder / "answers.jsonl"
    return (
        _numbered_files(folder, "rollouts/step_", ".jsonl", "step", last_step)
        or _numbered_files(folder, "iteration_", f"/{ROUND_SCORES}", "round", None)
        or ([(EVALUATION, evaluation)] if evaluation.is_file() and _has_completions(evaluation) else [])
    )


def _has_completions(path: Path) -> bool:
    """Return whether an evaluation has generated answers. That of an offline method holds only its rows' metrics."""
    return next(read_lines(path, lambda line: "completion" in line), False)


def _numbered_files(folder: Path, prefix: str, suffix: str, unit: str, last: int | None) -> list[tuple[str, Path]]:
    """Return the label and path of each file named `prefix` + number + `suffix`, in order, up to the number `last`.

    A file past the last step belongs to a step that is still running, or that a resume has abandoned.
    """
    paths = {
        int(match[1]): path
        for path in folder.glob(f"{prefix}*{suffix}")
        if (match := re.search(rf"{prefix}([0-9]+){re.escape(suffix)}$", str(path)))
    }
    return [(f"{unit} {number:,}", paths[number]) for number in sorted(paths) if last is None or number <= last]


def _select(title: str, files: Sequence[tuple[str, Path]]) -> BestAndWorst:
    answers = (answer for label, path in files for answer in _read_answers(label, path) if answer)
    count = 0
    best: list[SavedAnswer] = []
    worst: list[SavedAnswer] = []
    for batch in batched(answers, 256):
        count += len(batch)
        best = _first_of_each_prompt(sorted([*best, *batch], key=lambda answer: -answer.reward))
        worst = _first_of_each_prompt(sorted([*worst, *batch], key=lambda answer: answer.reward))
    # With few distinct rewards the two lists overlap, so show each answer in only one of them.
    best = [answer for answer in best if answer.reward > worst[0].reward] or best
    return BestAndWorst(title, count, best, [answer for answer in worst if answer not in best])


def _first_of_each_prompt(answers: Iterable[SavedAnswer]) -> list[SavedAnswer]:
    """Keep one answer per prompt, so that an easy prompt cannot fill the list."""
    firsts: dict[object, SavedAnswer] = {}
    for answer in answers:
        # An environment may open the episodes of all its rows with the same messages.
        firsts.setdefault((answer.prompt, answer.images, answer.row if answer.episode else ""), answer)
    return list(firsts.values())[:ANSWERS_SHOWN]


def _read_answers(label: str, path: Path) -> Iterator[SavedAnswer | None]:
    """Yield the answers in a step's or a round's file, with None for an answer that has no reward."""
    if path.suffix == ".jsonl":
        yield from read_lines(path, lambda line: _parse_answer(label, line))
        return
    try:
        with reporting_read_errors(path):
            # Another program may have written this file, so parse it as leniently as the run does.
            instances = json.loads(path.read_bytes().rstrip(b"\x1a"), strict=False)["instances"]
        for instance in instances:
            for output in instance["output"]:
                line = {"prompt": instance["input"], "completion": output["text"], "reward": float(output["score"])}
                yield _parse_answer(label, line)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: it is not JSON") from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise UserError(f"{path} does not hold instances, each with an input and scored outputs") from None


def _parse_answer(label: str, line: dict[str, Any]) -> SavedAnswer | None:
    if missing := [name for name in ("prompt", "completion") if line.get(name) is None]:
        raise ValueError(f"it has no {missing[0]}")
    if (reward := finite_or_none("reward", line.get("reward"))) is None:
        return None
    if not isinstance(parts := line.get("rewards") or {}, dict):
        raise ValueError("rewards is not an object")
    parts = {name: finite_or_none(f"rewards.{name}", value) for name, value in parts.items()}
    row = " · ".join(f"{key} {line[key]}" for key in ("set", "row", "data_source") if line.get(key) is not None)
    advantage, acc = (finite_or_none(name, line.get(name)) for name in ("advantage", "acc"))
    prompt, completion, cut_off = str(line["prompt"]), str(line["completion"]), line.get("finish") == "length"
    if not isinstance(images := line.get("images") or [], list):
        raise ValueError("images is not a list")
    episode, images = parse_episode(line), tuple(map(str, images))
    return SavedAnswer(label, prompt, completion, reward, parts, cut_off, row, advantage, acc, episode, images)
