"""MFU in SFT, and long-prompt DPO against TRL, in bf16 on one GPU. Its weights and rows are random."""

import argparse
import math
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.race import Race, disagreement, ratios, spread, write_rows
from benchmarks.shapes import MODELS
from benchmarks.turns import Contender, Result, take_turns
from megalign.platform.packages import has_cudnn_attention
from tests.models import tiny_config, tiny_tokenizer

SHAPES = {"0.6B": "Qwen3-0.6B", "4B": "Qwen3-4B, 18 layers", "tiny": "tiny"}
KERNELS = ["flex", "flash", *(["cudnn"] if has_cudnn_attention() else [])]
TOLERANCE, BATCH, TEMPLATE_TOKENS = 5e-2, 8, 20


def save_model(folder: Path, name: str) -> str:
    rope = {"rope_type": "default", "rope_theta": 1e6}
    config = tiny_config("qwen3", **MODELS.get(name, {}), max_position_embeddings=40_960, rope_parameters=rope)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    tiny_tokenizer(adds_bos=False).save_pretrained(folder)
    return str(folder)


def random_rows(count: int, **lengths: int) -> list[dict]:
    """A letter is a token."""
    random = np.random.default_rng(0)

    def turn(field: str, length: int) -> list[dict]:
        text = "".join(map(chr, random.integers(ord("a"), ord("z") + 1, length)))
        return [{"role": "user" if field == "prompt" else "assistant", "content": text}]

    return [{field: turn(field, length) for field, length in lengths.items()} for _ in range(count)]


def alone(contender: Contender) -> Result:
    """Run it to its end. A stopped process would keep its share of the GPU's memory."""
    take_turns([contender])
    shutil.rmtree(contender.metrics.with_name("model"), ignore_errors=True)
    return contender.result()


def cells(result: Result) -> str:
    return f"{spread(result.seconds[1:], 3)} s | {max(line.get('peak_memory', 0) for line in result.lines):.1f} GiB"


def mfu_of(result: Result) -> str:
    return spread([100 * line["mfu"] for line in result.lines[1:]], 1, "%")


def sft(folder: Path, model: str, name: str, args: argparse.Namespace) -> bool:
    """Compare the attention kernels. They must agree with each other."""
    write_rows(folder, random_rows(args.steps * BATCH, prompt=12, completion=args.tokens - 12 - TEMPLATE_TOKENS))
    results = []
    for kernel in args.attention:
        race = Race("", "sft", BATCH, [], {"precision": "bf16", "kernels.attention": kernel})
        results.append(result := alone(race.megalign(folder, model, args.steps, math.inf)))
        gap = disagreement(result, results[0])
        print(f"| {name}, SFT | {kernel} | {cells(result)} | MFU {mfu_of(result)} | steps differ by {gap:.0e} |")
    return all(disagreement(result, results[0]) <= TOLERANCE for result in results)


def dpo(folder: Path, model: str, name: str, args: argparse.Namespace) -> bool:
    answer, race = args.tokens // 16, Race("", "dpo", BATCH, [], {"precision": "bf16"})
    write_rows(folder, random_rows(args.steps * BATCH, prompt=args.tokens - 3 * answer, chosen=answer, rejected=answer))
    ours = alone(race.megalign(folder, model, args.steps, math.inf))
    print(f"| {name}, DPO | megalign | {cells(ours)} | MFU {mfu_of(ours)} |")
    try:
        title, theirs = "TRL", alone(race.trl(folder, model, args.steps, math.inf, {"bf16": True}))
    except SystemExit as failure:
        if "out of memory" not in str(failure):
            raise
        settings = {"bf16": True, "gradient_checkpointing": True}
        title, theirs = "TRL, recomputing to fit", alone(race.trl(folder, model, args.steps, math.inf, settings))
    speed, gap = spread(ratios(theirs, ours), 2, "x"), disagreement(ours, theirs)
    print(f"| {name}, DPO | {title} | {cells(theirs)} | megalign's speed is {speed} | steps differ by {gap:.0e} |")
    return gap <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.6B", "4B"])
    parser.add_argument("--methods", nargs="+", choices=["sft", "dpo"], default=["sft", "dpo"])
    parser.add_argument("--attention", nargs="+", default=KERNELS, help="the kernels to compare in SFT")
    parser.add_argument("--tokens", type=int, default=4096, help="the length of a row")
    parser.add_argument("--steps", type=int, default=6, help="the first is not counted")
    args = parser.parse_args()
    if torch.cuda.device_count() != 1 and args.shapes != ["tiny"]:
        sys.exit("this needs exactly one GPU: set CUDA_VISIBLE_DEVICES, or try --shapes tiny --attention auto")
    sys.stdout.reconfigure(line_buffering=True)
    agreed = []
    for name in map(SHAPES.get, args.shapes):
        with tempfile.TemporaryDirectory() as folder:
            model = save_model(Path(folder, "model"), name)
            agreed += [{"sft": sft, "dpo": dpo}[method](Path(folder), model, name, args) for method in args.methods]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
