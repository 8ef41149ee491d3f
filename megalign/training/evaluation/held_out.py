"""Score a part of a held-out set with a recipe, and return each row's terms and answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from megalign.data.dataset import Dataset
from megalign.data.images.image import Image
from megalign.data.sample import Group
from megalign.engine.batch import Batch, Totals
from megalign.engine.loss import LossFunction, Outputs
from megalign.platform import ranks
from megalign.platform.device import device, on_device
from megalign.recipes.online import OnlineRecipe
from megalign.recipes.recipe import Recipe
from megalign.rollout.rollout import denominators
from megalign.training.evaluation.statistics import ScoredRow, Term

EVAL_BATCHES = 4
"""The number of batches in one part of an evaluation."""
DENOMINATORS = ("tokens", "samples", "groups", "first_tokens")
"""The fields of `Totals` that the means of a `Batch` divide by."""


@dataclass(frozen=True)
class ScoredPart:
    """The results of consecutive rows of a held-out set."""

    stop: int
    """The index in the dataset at which the next part starts."""
    rows: list[ScoredRow]
    records: list[dict[str, Any]]
    """The lines of `answers.jsonl`: one for each generated answer, or for an offline method, one for each row."""
    images: Collection[Image] = ()
    """The images that the generated answers were about."""


def score_part(recipe: Recipe, prefix: str, dataset: Dataset, start: int, batch_size: int) -> ScoredPart:
    """Score the part of the set `prefix` that begins at `start`. Every rank must call this, and gets the result."""
    stop = min(start + EVAL_BATCHES * batch_size, len(dataset))
    if isinstance(recipe, OnlineRecipe):
        return _score_prompts(recipe, prefix, dataset, start, stop)
    return _score_given_answers(recipe, dataset, start, stop)


def _score_prompts(recipe: OnlineRecipe, prefix: str, dataset: Dataset, start: int, stop: int) -> ScoredPart:
    rollout, rows = recipe.sampler.evaluate(dataset[start:stop], prefix.partition("/")[2], start), []
    for one in rollout.by_prompt():
        sums = recipe.evaluation_sums(one)
        terms = {
            name: Term(total=sums[name]) if count is None else Term([(sums[name], count)])
            for name, count in denominators(sums).items()
        }
        rows.append(ScoredRow(one.answers[0][0].prompt.data_source, terms))
    return ScoredPart(stop, rows, list(rollout.records()), rollout.images())


def _score_given_answers(recipe: Recipe, dataset: Dataset, start: int, stop: int) -> ScoredPart:
    # A row with several answers has several groups, which must stay in one part to count as one unit.
    while stop < len(dataset) and dataset.origin(stop) == dataset.origin(stop - 1):
        stop += 1
    groups, loss = recipe.held_out(dataset[start:stop])
    outputs = recipe.model.forward(groups, **recipe.outputs) if groups else []
    origins: Sequence[tuple[int | None, str | None]] = [dataset.origin(index) for index in range(start, stop)]
    rows = [(origin, len(list(run))) for origin, run in groupby(origins)]
    if len(groups) != len(origins):
        # A custom recipe has dropped or split groups, so nothing says which row each one came from.
        rows = [((None, None), 1)] * len(groups)
    other_groups, other_outputs, local = iter(groups), iter(outputs), {}
    for index, ((number, data_source), count) in enumerate(rows):
        own_groups = list(islice(other_groups, count))
        own_outputs = list(islice(other_outputs, sum(map(len, own_groups))))
        # Every rank has all the outputs, so the ranks take turns.
        if index % ranks.world_size() == ranks.rank():
            out = _stacked(own_outputs)
            row = ScoredRow(data_source, _terms(loss, out, own_groups))
            local[index] = row, _record(number, row, out)
    results = {index: result for part in ranks.gather(local) for index, result in part.items()}
    ordered = [results[index] for index in range(len(rows))]
    return ScoredPart(stop, [row for row, _ in ordered], [record for _, record in ordered])


def _record(number: int | None, row: ScoredRow, out: Outputs) -> dict[str, Any]:
    record: dict[str, Any] = {"row": number, **({"data_source": row.data_source} if row.data_source else {})}
    record |= {name: term.value for name, term in row.terms.items()}
    return record | ({"scores": out.scores.tolist()} if "scores" in vars(out) else {})


def _stacked(outputs: Sequence[Outputs]) -> Outputs:
    """Join single samples' outputs as a loss takes them: [samples, scored tokens], or [samples] for scores."""
    columns = {name: [vars(each)[name] for each in outputs] for name in vars(outputs[0])}
    return Outputs(
        **{
            name: on_device(pad_sequence(values, batch_first=True) if values[0].ndim else torch.stack(values))
            for name, values in columns.items()
        }
    )


def _terms(loss: LossFunction, out: Outputs, groups: Sequence[Group]) -> dict[str, Term]:
    """Return one row's term of the loss and of each of its metrics.

    A loss does not say which count it divides by. So it is run once for each count, with that count at 1 and the others
    at infinity, which leaves the sum that is divided by that count. With all at infinity, what is not divided remains.
    """

    def run(**counts: int) -> dict[str, float]:
        totals: Any = dict.fromkeys((*DENOMINATORS, "input_tokens"), math.inf) | counts
        result = loss(out, Batch(groups, Totals(**totals), device()))
        return {name: float(value) for name, value in {"loss": result.value, **result.metrics}.items()}

    own, sums = Totals.of(groups), {count: run(**{count: 1}) for count in DENOMINATORS}
    return {
        name: Term([(sums[count][name] - total, getattr(own, count)) for count in DENOMINATORS], total)
        for name, total in run().items()
    }
