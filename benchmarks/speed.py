"""megalign against TRL on the CPU, in fp32: the tables of docs/performance.md. Exits 1 if a row's steps disagree."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import product
from benchmarks.race import Race, disagreement, ratios, spread, write_rows
from benchmarks.turns import Contender, Result, take_turns
from tests.models import save_tiny, sums

TOLERANCE = 5e-3
SMALL_PASSES = {"train.microbatch_tokens": 1024}
ONE, TWO, FOUR, EIGHT = ({"per_device_train_batch_size": rows} for rows in (1, 2, 4, 8))
AHEAD = {"precompute_ref_log_probs": True}
RACES = {
    "dpo": ("qa_pairs", Race("DPO, `qa_pairs`", "dpo", 2, [ONE, ONE | AHEAD, TWO], SMALL_PASSES)),
    "reward": ("qa_pairs", Race("reward model, `qa_pairs`", "reward", 2, [ONE, TWO], SMALL_PASSES)),
    "math": ("math_pairs", Race("DPO, `math_pairs`", "dpo", 4, [ONE, FOUR], SMALL_PASSES)),
    "sft": ("instructions", Race("SFT, `instructions`", "sft", 16, [ONE, FOUR], SMALL_PASSES)),
    "grpo": ("gsm8k", Race("GRPO, whole step, `gsm8k`", "grpo", 2, [EIGHT, FOUR], SMALL_PASSES)),
    "update": ("qa_pairs", Race("GRPO update, `qa_pairs`", "grpo", 1, [ONE, TWO], {}, generates=False)),
}
WITHOUT = [{"train.share_prefixes": False, **SMALL_PASSES}, {"kernels.onednn": False}]
SAMPLING = ("refit", "generate", "reward")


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


def run(race: Race, contenders: list[Contender]) -> list[Result]:
    take_turns(contenders)
    return [each.result(() if race.generates else SAMPLING) for each in contenders]


def compare(race: Race, source: Path, args: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder, steps, agreed = Path(name), args.steps, True
        write_rows(folder, list(rows_of(source, race.method))[: steps * race.batch])
        model = with_a_head(args.model, folder / "model") if race.method == "reward" else args.model
        for settings in race.peers[: None if args.all_peers else 1]:
            # The longer run gets the longer turns, so that both span the same stretch of time.
            contenders = [race.megalign(folder, model, steps, 2), race.trl(folder, model, steps, 4, settings)]
            for kernel in ("default", "oneDNN") * (race.method == "sft" and not args.all_peers):
                output = folder / kernel
                contenders.append(Contender(kernel, ["-m", "benchmarks.product", str(output), kernel], output, 0.5))
            ours, theirs, *products = run(race, contenders)
            agreed &= (gap := disagreement(ours, theirs)) <= TOLERANCE
            cells = [race.title + f" {settings}" * args.all_peers]
            cells += [spread(each.seconds[1:], 1) for each in (ours, theirs)] + [spread(ratios(theirs, ours), 2, "x")]
            cells += [
                f"{ours.peak_gb:.1f} / {theirs.peak_gb:.1f} GB = {ours.peak_gb / theirs.peak_gb:.2f}",
                f"{gap:.0e}",
            ]
            print(f"| {' | '.join(cells)} |" if gap <= TOLERANCE else f"| {race.title}: steps differ by {gap} |")
            for each in products:
                print(_share_of_product(ours, each))
        if args.causes:
            ours, *others = run(race, [race.megalign(folder, model, steps, 2, **each) for each in [{}, *WITHOUT]])
            gains = [spread(ratios(other, ours), 2, "x") for other in others]
            print(f"|   {race.title}, of which | sharing {gains[0]} | oneDNN {gains[1]} |")
    return agreed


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
    parser.add_argument("--all-peers", action="store_true", help="try each of TRL's settings")
    parser.add_argument("--causes", action=argparse.BooleanOptionalAction, default=True, help="turn each gain off too")
    args = parser.parse_args()

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.stdout.reconfigure(line_buffering=True)
    print("| | megalign, s | TRL, s | speed | peak memory | steps differ by |\n|---|---|---|---|---|---|")
    chosen = [RACES[key] for key in args.rows if key in RACES]
    agreed = [compare(race, args.data / name / "train.jsonl", args) for name, race in chosen]
    if "start" in args.rows:
        start_up()
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
