"""DPO in megalign and in TRL, side by side on the same rows: time, peak memory and losses.

Both run fp32 on the CPU in one process, with the same threads. Exits 1 if their losses disagree.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from turns import Contender, Result, take_turns

LR, BETA, LOSS_TOLERANCE = 1e-5, 0.1, 1e-3
PEERS = {
    "pair": ("TRL, 1 pair a microbatch", []),
    "ahead": ("TRL, 1 pair a microbatch, reference pass ahead", ["--reference-ahead"]),
    "recompute": ("TRL, 1 pair a microbatch, recomputation", ["--recompute"]),
    "batch": ("TRL, whole batch, recomputation", ["--whole-batch", "--recompute"]),
}


def first_pairs(path: Path, count: int) -> list[str]:
    """The first pair of each of the first `count` questions, so that no two rows have one prompt."""
    rows: dict[str, str] = {}
    for line in path.read_text(encoding="utf-8").strip().split("\n"):
        rows.setdefault(json.dumps(json.loads(line)["prompt"]), line)
    if len(rows) < count:
        sys.exit(f"{path} has {len(rows)} questions, and these steps need {count}")
    return list(rows.values())[:count]


def compare(args: argparse.Namespace, peer: str) -> list[Result]:
    with tempfile.TemporaryDirectory() as name:
        rows, ours, theirs = (Path(name, part) for part in ("rows.jsonl", "megalign", "trl"))
        rows.write_text("\n".join(first_pairs(args.data, args.steps * args.batch_size)), encoding="utf-8")
        settings = {
            "model": args.model,
            "output": ours,
            "data.train": rows,
            "data.shuffle": "false",
            "train.steps": args.steps,
            "checkpoint.keep": 0,
            "train.batch_size": args.batch_size,
            "train.microbatch_tokens": args.microbatch_tokens,
            "optim.lr": LR,
            "dpo.beta": BETA,
        }
        megalign = ["-m", "megalign", "train", "dpo", *(f"{key}={value}" for key, value in settings.items())]
        label, options = PEERS[peer]
        trl = [str(Path(__file__).with_name("trl_dpo.py")), f"--model={args.model}", f"--rows={rows}", *options]
        trl += [f"--output={theirs}", f"--steps={args.steps}", f"--batch-size={args.batch_size}"]
        trl += [f"--lr={LR}", f"--beta={BETA}"]
        # The longer run gets the longer turns, so that both span the same stretch of time.
        results = take_turns([Contender("megalign", megalign, ours, turn=2), Contender(label, trl, theirs, turn=4)])
    for result in results:
        seconds, losses = ", ".join(f"{s:.0f}" for s in result.seconds), ", ".join(f"{x:.6f}" for x in result.losses)
        print(f"| {result.name} | {seconds} | {losses} | {result.peak_gb:.1f} GB |", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines of prompt, chosen and rejected, as lists of messages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--microbatch-tokens", type=int, default=1024)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="TRL's settings to try")
    args = parser.parse_args()

    print("| | seconds a step | loss | peak memory |\n|---|---|---|---|", flush=True)
    races = [compare(args, peer) for peer in args.peers]
    # Each race has its own megalign run, so ratios compare across races even when the machine's speed drifts.
    ours, best = min(races, key=lambda race: sum(race[1].seconds) / sum(race[0].seconds))
    gaps = [abs(a - b) for one, other in races for a, b in zip(one.losses, other.losses, strict=True)]
    print(
        f"\nAgainst the fastest ({best.name}): {sum(best.seconds) / sum(ours.seconds):.2f}x the speed, "
        f"in {ours.peak_gb / best.peak_gb:.2f}x the peak memory. Losses differ by at most {max(gaps):.1e}."
    )
    sys.exit(0 if all(gap <= LOSS_TOLERANCE for gap in gaps) else 1)


if __name__ == "__main__":
    main()
