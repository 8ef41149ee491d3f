"""Score a file's answers with a reward model, under any layout."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from megalign.config.run import RunConfig
from megalign.data.sample import Group
from megalign.errors import NonFiniteError, UserError
from megalign.hf.architecture import SCORE_HEAD
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.settings import RewardHead
from megalign.platform import ranks
from megalign.platform.disk import atomic_rename, lexists
from megalign.platform.launch import run_on_ranks
from megalign.recipes.recipe import Recipe
from megalign.recipes.requirements import POLICY, Requirements
from megalign.recipes.reward import RewardSettings
from megalign.run_context import RunContext
from megalign.tools.toolbox import Toolbox
from megalign.training.build import build_engines, build_recipe, build_tracer
from megalign.training.job import Job

BATCHES_PER_PASS = 4
"""The number of batches, of `train.batch_size` rows each, that are scored together."""
PROGRESS_SECONDS = 30


class ScoreRun(RunConfig):
    """A run whose rows may have any format, since they are only scored."""

    @property
    def requirements(self) -> Requirements:
        return replace(super().requirements, rows="anything")


def score(run: RunConfig) -> str:
    """Score the rows of `data.eval`, and return a summary.

    `run` has the method `tool_reward`, so that it accepts the tool settings. The model's own config decides whether it
    is scored as a plain or as a tool-augmented reward model.
    """
    assert run.output
    output = Path(run.output).expanduser()
    if ranks.from_rank_0(lexists(output)):
        raise UserError(f"output={run.output} exists already")
    reward_head = (
        HfCheckpoint.open(run.model, run.trust_remote_code, scalar_head=True).with_stored_head().reward_head
        or RewardHead()
    )
    overrides: dict[str, Any] = {"method": "reward", "recipe": RewardSettings(pooling=reward_head.pooling)}
    if reward_head.trace:
        overrides = {
            "recipe": run.recipe.model_copy(update={"pooling": reward_head.pooling, **reward_head.trace.model_dump()})
        }
    if reward_head.max_image_tokens and "max_image_tokens" not in run.data.model_fields_set:
        overrides["data"] = run.data.model_copy(update={"max_image_tokens": reward_head.max_image_tokens})
    job = Job.prepare(ScoreRun(**dict(run) | overrides).for_inference())
    if SCORE_HEAD not in job.checkpoint.files:
        raise UserError(f"model {run.model} is not a reward model: it has no {SCORE_HEAD}")
    if ranks.rank() == 0:
        print(job.data.train.summary(), flush=True)
    partial = output.with_name(f".{output.name}.{uuid4().hex[:8]}")
    try:
        return run_on_ranks(job.ranks, score_rank, job, partial, output)
    finally:
        if partial.is_file():
            partial.unlink()


def score_rank(job: Job, partial: Path, output: Path) -> str:
    """Score the rows on this rank. Rank 0 appends to `partial`, and renames it to `output` at the end."""
    data, size = job.data.train, BATCHES_PER_PASS * job.run.train.batch_size
    written, correct, ranked = 0, 0.0, 0
    rows = data.rows()

    def append(lines: list[dict[str, Any]]) -> None:
        def write() -> None:
            output.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)

        ranks.on_rank_0(write)

    def unscored(stop: int) -> list[dict[str, Any]]:
        return [{"row": row, "score": None, "scores": None} for row in range(written, stop)]

    last_report = time.monotonic()
    ranks.connect()
    append([])
    engines, tokenizer = build_engines(job), job.checkpoint.tokenizer()
    with closing(Toolbox(job.tools)) as toolbox:
        recipe = build_recipe(job, engines, generate_traces=build_tracer(job, engines[POLICY], toolbox, RunContext()))
        for start in range(0, len(data), size):
            groups, lines = data[start : start + size], []
            for group, result, row in zip(groups, _scores(recipe, groups, tokenizer), rows, strict=False):
                if not np.isfinite(result["scores"]).all():
                    raise NonFiniteError(f"row {row} has the scores {result['scores']}")
                lines += [*unscored(row), {"row": row, "score": result["scores"][0], **result}]
                written = row + 1
                if len(agreement := _agreement(group, result["scores"])):
                    correct += agreement.mean()
                    ranked += 1
            append(lines)
            if ranks.rank() == 0 and time.monotonic() - last_report > PROGRESS_SECONDS:
                last_report = time.monotonic()
                print(f"{written:,} of {data.counts.rows:,} rows", flush=True)
    append(unscored(data.counts.rows))
    ranks.on_rank_0(lambda: atomic_rename(partial, output))
    accuracy = f"; accuracy {correct / ranked:.4f} on the {ranked:,} rows that rank their answers" if ranked else ""
    return f"wrote {output}{accuracy}"


def _scores(recipe: Recipe, rows: Sequence[Group], tokenizer: Any) -> Iterator[dict[str, Any]]:
    groups, _ = recipe.held_out(rows)
    outputs = iter(recipe.model.forward(groups))
    for group in groups:
        result: dict[str, Any] = {"scores": [float(out.scores) for out in islice(outputs, len(group))]}
        if "opening" in group[0].values:
            result["traces"] = [tokenizer.decode(each.tokens[int(each.values["opening"]) :].tolist()) for each in group]
        yield result


def _agreement(group: Group, scores: list[float]) -> Any:
    """Return a [pairs] array of whether the scores agree with the row's ranking, for each pair that is not tied."""
    ranking, predicted = np.array([sample.values.get("rank", 0) for sample in group]), np.array(scores)
    return (predicted[:, None] > predicted)[ranking[:, None] > ranking]
