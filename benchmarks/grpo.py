"""Whole GRPO steps in megalign and in TRL, side by side on the same prompts: time, peak memory and refit's share.

Both run fp32 on the CPU in one process, with the same threads and reward, and each samples its own answers.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from turns import Contender, take_turns

STAGES = ("refit", "generate", "reward")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines of question and answer, as GSM8K has them")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=2, help="prompts a step")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--microbatch", type=int, default=8, help="answers in one of TRL's passes")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        rows, ours, theirs = (Path(name, part) for part in ("rows.jsonl", "megalign", "trl"))
        rows.write_bytes(b"\n".join(args.data.read_bytes().splitlines()[: args.steps * args.batch_size]))
        settings = {
            "model": args.model,
            "output": ours,
            "rewards": "math",
            "data.train": rows,
            "data.shuffle": "false",
            "train.steps": args.steps,
            "train.batch_size": args.batch_size,
            "rollout.samples": args.samples,
            "rollout.max_new_tokens": args.tokens,
            "checkpoint.keep": 0,
        }
        megalign = ["-m", "megalign", "train", "grpo", *(f"{key}={value}" for key, value in settings.items())]
        trl = [str(Path(__file__).with_name("trl_grpo.py")), f"--rows={rows}", f"--output={theirs}"]
        trl += [f"--{key.replace('_', '-')}={value}" for key, value in vars(args).items() if key != "data"]
        contenders = [Contender("megalign", megalign, ours, turn=2), Contender("TRL", trl, theirs, turn=4)]
        results = take_turns(contenders)

    print("| | seconds a step | tokens an answer | peak memory |\n|---|---|---|---|")
    for contender, result in zip(contenders, results, strict=True):
        length = statistics.mean(line["length"] for _, line in contender.lines)
        seconds = ", ".join(f"{each:.0f}" for each in result.seconds)
        print(f"| {result.name} | {seconds} | {length:.1f} | {result.peak_gb:.1f} GB |")
    total, shares = sum(results[0].seconds), dict.fromkeys(STAGES, 0.0)
    for end, line in contenders[0].lines:
        # A step begins with these stages, in this order.
        end -= line["seconds"]
        for stage in STAGES:
            end += line[f"{stage}_seconds"]
            shares[stage] += contenders[0].charged(end, line[f"{stage}_seconds"]) / total
    print(f"\n{sum(results[1].seconds) / total:.2f}x the speed of TRL. Of megalign's step:", end=" ")
    print(", ".join(f"{stage} {share:.1%}" for stage, share in (shares | {"update": 1 - sum(shares.values())}).items()))


if __name__ == "__main__":
    main()
