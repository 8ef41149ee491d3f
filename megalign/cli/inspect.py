import json
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megalign.cli.arguments import Overrides, Source

if TYPE_CHECKING:
    from megalign.data.dataset import Dataset
    from megalign.data.sample import Sample


def inspect(
    source: Source,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line of row, tokens and mask for each sample.")] = False,
    rows: Annotated[int, typer.Option(min=0, help="Rows to show as text.")] = 2,
) -> None:
    """Show what will be trained on. Loads no weights."""
    from megalign.training.config import load_run

    run = load_run(source, overrides or [])

    from megalign.bridge.checkpoint import Checkpoint
    from megalign.platform import ranks
    from megalign.training.sources import load_data

    checkpoint = Checkpoint.open(run.model, run.trust_remote_code)
    data = load_data(run, checkpoint)
    train = data.train
    if ranks.rank() != 0:
        return
    if as_json:
        for row, group in zip(train.rows, train.groups, strict=True):
            for sample in group:
                print(json.dumps({"row": row, "tokens": sample.tokens.tolist(), "mask": (sample.mask * 1).tolist()}))
        return
    tokenizer = checkpoint.tokenizer()
    for row, group in zip(train.rows[:rows], train.groups, strict=False):
        for number, sample in enumerate(group, 1):
            typer.secho(f"row {row}, sample {number}: {len(sample.tokens)} tokens, {sample.scored} «scored»", bold=True)
            typer.echo(_marked(sample, tokenizer) + "\n")
    for name, dataset in data.named().items():
        print(f"{name}: {dataset.summary()}\n  {_counts(dataset, run.train.share_prefixes)}")


def _marked(sample: "Sample", tokenizer: Any) -> str:
    parts = []
    for scored, run in groupby(zip(sample.mask, sample.tokens, strict=True), key=lambda pair: pair[0]):
        text = tokenizer.decode([int(token) for _, token in run])
        # Control characters in the data must not reach the terminal.
        text = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
        parts.append(typer.style(f"«{text}»", fg="green") if scored else text)
    return "".join(parts)


def _counts(dataset: "Dataset", share: bool) -> str:
    from megalign.data.sample import samples_of
    from megalign.engine.tree import walk

    samples = samples_of(dataset.groups)
    lengths = sorted(len(sample.tokens) for sample in samples)
    shared = sum(shared for group in dataset.groups for _, shared in walk(group, share))
    return (
        f"{sum(lengths):,} tokens, {sum(sample.scored for sample in samples):,} scored, "
        f"{shared:,} shared within a row; lengths {lengths[0]:,} to {lengths[-1]:,}, "
        f"median {lengths[len(lengths) // 2]:,}"
    )
