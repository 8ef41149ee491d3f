import json
import math
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megalign.cli.arguments import Overrides, Source
from megalign.errors import UserError

if TYPE_CHECKING:
    from megalign.config.run import RunConfig
    from megalign.data.dataset import Dataset
    from megalign.data.images.image import ImageSpan
    from megalign.data.sample import Sample
    from megalign.hf.architecture import Architecture

BINS = 8
BAR_WIDTH = 30
MEASURED_STEPS = 50
MEASURED_ROWS = 1000
SHOWN_VALUES = ("label", "rank", "margin")


def inspect(
    source: Source,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each sequence's row, tokens and mask.")] = False,
    rows: Annotated[int, typer.Option(min=0, help="Rows to show as text.")] = 2,
) -> None:
    """Show what will be trained on. Loads no weights."""
    from megalign.config.loading import load_run

    run = load_run(source, overrides or [])

    from megalign.data.sample import flatten_branches
    from megalign.platform import ranks
    from megalign.training.checkpointing.legacy import with_values
    from megalign.training.data import load_data
    from megalign.training.models import open_policy

    if run.output:
        run = with_values(run, _inherited_settings(run))
    checkpoint = open_policy(run, run.model)
    data = load_data(run, checkpoint)
    train = data.train
    if ranks.rank() != 0:
        return
    if as_json:
        for warning in train.warnings():
            print(warning, file=sys.stderr)
        for row, group in zip(train.rows(), train, strict=True):
            for branch in flatten_branches(group):
                mask = branch.mask.astype(int).tolist()
                images = {"images": [_image_record(span) for span in branch.images]} if branch.images else {}
                print(json.dumps({"row": row, "tokens": branch.tokens.tolist(), "mask": mask} | images))
        return
    tokenizer = checkpoint.tokenizer()
    for row, group in zip(train.rows(), train[:rows], strict=False):
        for number, sample in enumerate(group, 1):
            values = "".join(f", {name} {value:g}" for name, value in sample.values.items() if name in SHOWN_VALUES)
            for branch_number, branch in enumerate(sample.branches(), 1):
                place = f"row {row}, sample {number}" + (f", branch {branch_number}" if sample.forks else "")
                typer.secho(f"{place}: {len(branch.tokens)} tokens, {branch.scored} «scored»{values}", bold=True)
                typer.echo(_mark_scored_tokens(branch, tokenizer) + "\n")
    for name, dataset in data.named().items():
        print(f"{name}: {dataset.summary()}", *_details(dataset, run, checkpoint.architecture), sep="\n  ")


def _inherited_settings(run: "RunConfig") -> dict[str, Any]:
    """Return the keys that training would take over from a run in `output`. Whatever else is there is not an error."""
    from megalign.training.checkpointing.resume import inherited_settings
    from megalign.training.run_folder import RunFolder

    try:
        return inherited_settings(run, RunFolder(run))
    except UserError:
        return {}


def _image_record(span: "ImageSpan") -> dict[str, Any]:
    """Return an image's place among the tokens, its size, its hash, and its file unless it was embedded in its row."""
    source = span.image.source
    path = None if isinstance(source, bytes) or source.size >= 0 else str(source.path)
    return {
        "start": span.start,
        "stop": span.stop,
        "size": span.image.size,
        "hash": span.image.digest.hex(),
        "path": path,
    }


def _mark_scored_tokens(sample: "Sample", tokenizer: Any) -> str:
    """Decode a sample, with the tokens that the loss scores «marked» and in colour, and a label for each image."""
    parts, start = [], 0
    for span in [*sample.images, None]:
        between = slice(start, span.start if span else None)
        pairs = zip(sample.mask[between], sample.tokens[between], strict=True)
        for scored, run in groupby(pairs, key=lambda pair: pair[0]):
            text = _printable(tokenizer.decode([int(token) for _, token in run]))
            parts.append(typer.style(f"«{text}»", fg="green") if scored else text)
        if span:
            path, (width, height), start = _image_record(span)["path"], span.image.size, span.stop
            name = f" {_printable(Path(path).name)}" if path else ""
            parts.append(typer.style(f"[image{name}: {width} x {height}, {span.stop - span.start} tokens]", fg="cyan"))
    return "".join(parts)


def _printable(text: str) -> str:
    """Spell out control characters, which must not reach the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def _details(dataset: "Dataset", run: "RunConfig", model: "Architecture") -> Iterator[str]:
    """Yield the lines that describe a dataset: what was dropped, a histogram of lengths, and prefix sharing."""
    import numpy as np

    if dataset.reports_drops:
        for note, location in dataset.counts.examples.items():
            if note in dataset.counts.dropped:
                yield f"{note}: first at {location}"
    yield from dataset.warnings()
    lengths = dataset.lengths()
    shortest, longest = int(lengths.min()), int(lengths.max())
    spread = f"lengths {shortest:,} to {longest:,}, median {np.median(lengths):,.0f}"
    yield f"{lengths.sum():,} tokens in {len(lengths):,} samples; {spread}"
    if dataset.has_images:
        yield _describe_images(dataset)
    width = math.ceil((longest - shortest + 1) / BINS)
    counts = np.bincount((lengths - shortest) // width)
    for start, count in zip(range(shortest, longest + 1, width), counts, strict=True):
        bar = "#" * math.ceil(BAR_WIDTH * count / counts.max())
        yield f"{start:>9,} to {start + width - 1:<9,} {bar:{BAR_WIDTH}} {count:,}"
    if not run.online:
        yield _describe_prefix_sharing(dataset, run, model)


def _describe_images(dataset: "Dataset") -> str:
    """Report the images of evenly spaced rows: how many tokens each takes, and their share of all the tokens."""
    from megalign.data.sample import flatten_groups

    samples = flatten_groups(groups := dataset.evenly_spaced(MEASURED_ROWS))
    spans = [span for sample in samples for span in sample.images]
    lengths = [span.stop - span.start for span in spans] or [0]
    share = sum(lengths) / sum(len(sample.tokens) for sample in samples)
    return (
        f"{len(groups):,} rows have {len({span.image for span in spans}):,} distinct images of {min(lengths):,} to "
        f"{max(lengths):,} tokens, which are {share:.0%} of their tokens"
    )


def _describe_prefix_sharing(dataset: "Dataset", run: "RunConfig", model: "Architecture") -> str:
    """Report what prefix sharing saves, by packing the first steps as a single replica would."""
    from megalign.data.sample import flatten_groups
    from megalign.engine.packing import Packer
    from megalign.engine.sizing import SIZES, fastest_gpu_size
    from megalign.engine.tree import computed_spans

    order = dataset.order(run.train.batch_size, run.data.shuffle, run.seed)
    share = run.train.share_prefixes
    steps = min(MEASURED_STEPS, order.steps_per_epoch)
    tokens = scored = computed = 0
    # The device that will train is unknown here, so `auto` is taken to be a GPU with room for any shared prefix.
    microbatch_tokens, max_tokens = run.train.microbatch_tokens, run.train.max_microbatch_tokens
    budget = fastest_gpu_size(model, run.parallel) if microbatch_tokens == "auto" else microbatch_tokens
    auto_limit = SIZES[-1] if microbatch_tokens == "auto" else 0
    packer = Packer(budget, share, limit=auto_limit if max_tokens == "auto" else max_tokens)
    for step in range(1, steps + 1):
        groups = [dataset[index] for index in order.batch(step)]
        for indices in packer.partition(groups)[0]:
            samples = flatten_groups([groups[index] for index in indices])
            tokens += sum(sum(sample.branch_lengths) for sample in samples)
            scored += sum(sample.scored for sample in samples)
            computed += sum(stop - start for start, stop in computed_spans(samples, share))
    return (
        f"the first {steps} batches have {tokens:,} tokens, {scored:,} scored; "
        f"sharing prefixes saves {1 - computed / tokens:.0%}, so {computed:,} are computed"
    )
