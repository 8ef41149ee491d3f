"""Accuracy on TARA's calendar test set of reward models with tools, and without."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = ["train.batch_size=4", "train.steps=40", "optim={lr: 2e-4, schedule: linear, warmup_steps: 3}"]
CASES = {
    "tools": ["tool_reward", "tool_reward.rationale=false", "tool_reward.learn_observations=false"],
    "tools_and_rationale": ["tool_reward"],
    "plain": ["reward"],
    "plain_longer": ["reward", "train.steps=80", "optim.lr=5e-5"],
}
TRACING = ["tool_reward.tools=calendar", "tool_reward.trace_tokens=192"]


def megalign(*arguments: str) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "megalign", *arguments], check=True, stdout=sys.stderr)
    return (time.monotonic() - started) / 60


def accuracy(rows: Path, scores: Path) -> str:
    right = defaultdict(list)
    for row, line in zip(*(map(json.loads, path.read_text().splitlines()) for path in (rows, scores)), strict=True):
        for kind in ("all", row["pos_answer"]["actions"]["Action"]):
            right[kind].append(line["scores"][0] > line["scores"][1])
    return ", ".join(f"{kind} {sum(each)}/{len(each)} ({sum(each) / len(each):.1%})" for kind, each in right.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of TARA's files")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    args = parser.parse_args()
    train, test = (args.data / f"agent_calendar_{split}.json" for split in ("train", "test"))
    with tempfile.TemporaryDirectory() as scratch:
        for case in args.cases:
            run, (method, *own) = Path(args.keep or scratch, case), CASES[case]
            settings = [f"data.train={train}", "checkpoint.keep=0", *TRAINING, *own]
            trained = megalign("train", method, f"model={MODEL}", f"output={run}", *settings)
            scores = run / "scores.jsonl"
            scored = megalign("score", f"model={run / 'model'}", f"data.eval={test}", f"output={scores}", *TRACING)
            print(f"{case}: {accuracy(test, scores)}; {trained:.0f} min to train, {scored:.0f} to score", flush=True)


if __name__ == "__main__":
    main()
