"""DPO in megalign and in TRL, one after the other on the same rows: time, peak memory and losses.

Both run fp32 on the CPU in one process, with the same threads. Exits 1 if their losses disagree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

LR, BETA, LOSS_TOLERANCE = 1e-5, 0.1, 1e-3
PEERS = {
    "pair": ("TRL, 1 pair a microbatch", []),
    "ahead": ("TRL, 1 pair a microbatch, reference pass ahead", ["--reference-ahead"]),
    "recompute": ("TRL, 1 pair a microbatch, recomputation", ["--recompute"]),
    "batch": ("TRL, whole batch, recomputation", ["--whole-batch", "--recompute"]),
}


@dataclass(frozen=True)
class Result:
    name: str
    seconds: list[float]
    losses: list[float]
    peak_gb: float

    def row(self) -> str:
        seconds, losses = ", ".join(f"{s:.0f}" for s in self.seconds), ", ".join(f"{x:.6f}" for x in self.losses)
        return f"| {self.name} | {seconds} | {losses} | {self.peak_gb:.1f} GB |"


def first_pairs(path: Path, count: int) -> list[str]:
    """The first pair of each of the first `count` questions, so that no two rows have one prompt."""
    rows: dict[str, str] = {}
    for line in path.read_text(encoding="utf-8").strip().split("\n"):
        rows.setdefault(json.dumps(json.loads(line)["prompt"]), line)
    if len(rows) < count:
        sys.exit(f"{path} has {len(rows)} questions, and these steps need {count}")
    return list(rows.values())[:count]


def measure(name: str, command: list[str], output: Path) -> Result:
    log = output.with_suffix(".log")
    with log.open("w") as file:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.Popen([sys.executable, *command], stdout=file, stderr=file, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed:\n{log.read_text()}")
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    seconds, losses = ([line[key] for line in lines] for key in ("seconds", "loss"))
    result = Result(name, seconds, losses, usage.ru_maxrss * 1024 / 1e9)
    print(result.row(), flush=True)
    return result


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
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = folder / "rows.jsonl"
        rows.write_text("\n".join(first_pairs(args.data, args.steps * args.batch_size)), encoding="utf-8")
        settings = {
            "model": args.model,
            "output": folder / "megalign",
            "data.train": rows,
            "data.shuffle": "false",
            "train.steps": args.steps,
            "train.batch_size": args.batch_size,
            "train.microbatch_tokens": args.microbatch_tokens,
            "optim.lr": LR,
            "dpo.beta": BETA,
        }
        command = ["-m", "megalign", "train", "dpo", *(f"{key}={value}" for key, value in settings.items())]
        ours = measure("megalign", command, folder / "megalign")

        command = [str(Path(__file__).with_name("trl_dpo.py")), f"--model={args.model}", f"--rows={rows}"]
        command += [f"--steps={args.steps}", f"--batch-size={args.batch_size}", f"--lr={LR}", f"--beta={BETA}"]
        peers = [
            measure(PEERS[key][0], [*command, f"--output={folder / key}", *PEERS[key][1]], folder / key)
            for key in args.peers
        ]

    best = min(peers, key=lambda peer: sum(peer.seconds))
    gaps = [abs(a - b) for peer in peers for a, b in zip(ours.losses, peer.losses, strict=True)]
    print(
        f"\nAgainst the fastest ({best.name}): {sum(best.seconds) / sum(ours.seconds):.2f}x the speed, "
        f"in {ours.peak_gb / best.peak_gb:.2f}x the peak memory. Losses differ by at most {max(gaps):.1e}."
    )
    sys.exit(0 if all(gap <= LOSS_TOLERANCE for gap in gaps) else 1)


if __name__ == "__main__":
    main()
