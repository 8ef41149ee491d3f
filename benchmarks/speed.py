"""megalign against TRL on the CPU, in fp32: the tables of docs/performance.md. Exits 1 if a row's steps disagree."""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import product, trace
from benchmarks.race import Race, disagreement, ratios, spread, write_rows
from benchmarks.turns import Contender, Result, take_turns
from tests.models import save_tiny, sums

TOLERANCE, TURN = 5e-3, 2
COLUMNS = ("megalign, s", "TRL, s", "speed", "peak memory", "steps differ by", "speed with sharing off")
ONE, TWO, FOUR, EIGHT = ({"per_device_train_batch_size": rows} for rows in (1, 2, 4, 8))
AHEAD = {"precompute_ref_log_probs": True}
RACES = {
    "dpo": ("qa_pairs", Race("DPO, `qa_pairs`", "dpo", 2, [ONE, ONE | AHEAD], lead=2.4)),
    "reward": ("qa_pairs", Race("reward model, `qa_pairs`", "reward", 2, [ONE, TWO], lead=2.2)),
    "math": ("math_pairs", Race("DPO, `math_pairs`", "dpo", 4, [ONE, FOUR])),
    "sft": ("instructions", Race("SFT, `instructions`", "sft", 16, [ONE, FOUR])),
    "grpo": ("gsm8k", Race("GRPO, whole step, `gsm8k`", "grpo", 2, [EIGHT, FOUR])),
    "grpo_qa": ("qa_pairs", Race("GRPO, whole step, `qa_pairs`", "grpo", 1, [ONE, TWO], lead=6)),
    "update": ("qa_pairs", Race("GRPO update, `qa_pairs`", "grpo", 1, [ONE, TWO], generates=False, lead=5)),
}
UNSHARED = {"train.share_prefixes": False}
SAMPLING = ("refit", "generate", "reward")
PHASES = (*SAMPLING, "forward_backward", "optimizer")


def rows_of(path: Path, method: str) -> Iterator[dict[str, Any]]:
    """As both sides read them, and the first of each question, so that no two have one prompt."""
    seen = set()
    for row in map(json.loads, path.read_bytes().splitlines()):
        if "prompt" not in row:
            question = row.get("question") or f"{row['instruction']}\n{row['input']}".strip()
            answer = [{"role": "assistant", "content": row.get("output", "")}]
            row = {"prompt": [{"role": "user", "content": question}], "completion": answer}
        if (key := json.dumps(row["prompt"])) not in seen:
            seen.add(key)
            yield {"prompt": row["prompt"]} if method == "grpo" else row


def with_a_head(model: str, folder: Path) -> str:
    """Each side would draw a new one of its own."""
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


@contextmanager
def prepared(race: Race, source: Path, model: str, steps: int) -> Iterator[tuple[Path, str]]:
    with tempfile.TemporaryDirectory() as name:
        write_rows(folder := Path(name), list(rows_of(source, race.method))[: steps * race.batch])
        yield folder, with_a_head(model, folder / "model") if race.method == "reward" else model


def run(race: Race, contenders: list[Contender]) -> list[Result]:
    take_turns(contenders)
    return [each.result(() if race.generates else SAMPLING) for each in contenders]


def cells_of(ours: Result, theirs: Result) -> str:
    cells = [spread(each.seconds[1:], 1) for each in (ours, theirs)] + [spread(ratios(theirs, ours), 2, "x")]
    cells += [f"{ours.peak_gb:.1f} / {theirs.peak_gb:.1f} GB = {ours.peak_gb / theirs.peak_gb:.2f}"]
    return " | ".join([*cells, f"{disagreement(ours, theirs):.0e}"])


def against_trl(race: Race, folder: Path, model: str, steps: int, with_unshared: bool = True) -> bool:
    contenders = [
        race.megalign(folder, model, steps, TURN),
        race.trl(folder, model, steps, TURN * race.lead, race.peers[0]),
    ]
    if with_unshared:
        contenders.append(race.megalign(folder, model, steps, TURN * max(1, 0.75 * race.lead), **UNSHARED))
    if race.method == "sft" and not race.image_side:
        contenders.append(race.megalign(folder, model, steps, TURN, **{"kernels.onednn": False}))
        for kernel in ("default", "oneDNN"):
            output = folder / kernel
            contenders.append(Contender(kernel, ["-m", "benchmarks.product", str(output), kernel], output, 0.4))
    ours, theirs, *more = run(race, contenders)
    unshared = spread(ratios(theirs, more.pop(0)), 2, "x") if with_unshared else ""
    if (gap := disagreement(ours, theirs)) > TOLERANCE:
        print(f"| {race.title}: steps differ by {gap} |")
        return False
    print(f"| {race.title} | {cells_of(ours, theirs)} | {unshared} |")
    if more:
        print(f"|   with oneDNN off | {cells_of(more[0], theirs)} |")
        print(*(_share_of_product(ours, each) for each in more[1:]), sep="\n")
    return True


def against_other_settings(race: Race, folder: Path, model: str, steps: int) -> bool:
    gaps = []
    for settings in race.peers[1:]:
        pair = [race.megalign(folder, model, steps, TURN), race.trl(folder, model, steps, TURN * race.lead, settings)]
        ours, theirs = run(race, pair)
        print(f"| {race.title} {settings} | {cells_of(ours, theirs)} |")
        gaps.append(disagreement(ours, theirs))
    return max(gaps) <= TOLERANCE


def profile(race: Race, folder: Path, model: str, steps: int) -> bool:
    (ours,) = run(race, [race.megalign(folder, model, steps, math.inf, **{"watch.profile": steps})])
    parts = trace.summary(next(folder.glob("*/profile/*.gz")))
    for part, cells in parts.items():
        print(f"| {race.title}{f': {part}' if len(parts) > 1 else ''} | {' | '.join(cells)} |")
    if race.method == "grpo" and (unprofiled := ours.lines[1:-1]):
        seconds = {phase: spread([line[f"{phase}_seconds"] for line in unprofiled], 1) for phase in PHASES}
        print(f"|   seconds without the profiler: {', '.join(f'{name} {each}' for name, each in seconds.items())} |")
    return True


def _share_of_product(ours: Result, other: Result) -> str:
    peak = 2 * product.SIZE**3 / statistics.median(other.seconds[1:]) / 1e9
    speeds = [
        line["tflops"] * 1e3 * (line["forward_backward_seconds"] + line["optimizer_seconds"]) / seconds
        for line, seconds in zip(ours.lines[1:], ours.seconds[1:], strict=True)
    ]
    share = spread([100 * speed / peak for speed in speeds], 0, "%")
    return f"|   useful GFLOP/s in SFT | {spread(speeds, 0)} | {other.name} product {peak:.0f} | {share} |"


def start_up(tries: int = 3) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), []
        write_rows(folder, sums(4))
        model = str(save_tiny(folder / "model", "llama"))
        for _ in range(tries):
            take_turns([contender := Race("", "sft", 4, []).megalign(folder, model, 1, 600)])
            seconds.append(contender.lines[0][0] - contender.turns[0][0])
    print(f"| start to the end of the first step, tiny model | {spread(seconds, 1)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with NAME/train.jsonl for each set of docs/performance.md")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", nargs="+", choices=[*RACES, "start"], default=[*RACES, "start"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not counted")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--other-peers", action="store_true", help="try TRL's other settings instead")
    instead.add_argument("--profile", action="store_true", help="say where megalign's last step goes instead")
    instead.add_argument("--no-unshared", action="store_true", help="leave out the run with sharing off")
    args = parser.parse_args()

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.stdout.reconfigure(line_buffering=True)
    race_trl = partial(against_trl, with_unshared=not args.no_unshared)
    measure = profile if args.profile else against_other_settings if args.other_peers else race_trl
    columns, agreed = trace.COLUMNS if args.profile else COLUMNS[: -1 if args.other_peers else None], []
    print(f"| | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name, race in (RACES[key] for key in args.rows if key in RACES):
        with prepared(race, args.data / name / "train.jsonl", args.model, args.steps) as (folder, model):
            agreed.append(measure(race, folder, model, args.steps))
    if "start" in args.rows and measure is race_trl:
        start_up()
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
