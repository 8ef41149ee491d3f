"""MFU in SFT, and long-prompt DPO against TRL, in bf16 on one GPU. Its weights and rows are random."""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.race import Race, disagreement, ratios, spread, write_rows
from benchmarks.turns import Contender, Result, take_turns
from tests.models import tiny_config, tiny_tokenizer

QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8}
SHAPES = {
    "Qwen3-0.6B": QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16},
    "Qwen3-4B": QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32},
    "tiny": {},
}
# With all its 36 layers, the weights and Adam's state of the 4B leave an 80 GB GPU no room for either side.
LAYERS = {"Qwen3-0.6B": 28, "Qwen3-4B": 18, "tiny": 2}
TOLERANCE, BATCH, TEMPLATE_TOKENS = 5e-2, 8, 20


def save_model(folder: Path, name: str) -> str:
    sizes = SHAPES[name] | {"num_hidden_layers": LAYERS[name], "max_position_embeddings": 40_960}
    config = tiny_config("qwen3", **sizes, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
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
    """A stopped process would keep its share of the GPU's memory."""
    take_turns([contender])
    return contender.result()


def measure(folder: Path, name: str, tokens: int, steps: int) -> bool:
    model, ours = save_model(folder / "model", name), {"precision": "bf16", "train.microbatch_tokens": 4 * tokens}
    ours["train.microbatch_tokens"] //= 2 if name == "Qwen3-4B" else 1
    write_rows(folder, random_rows(steps * BATCH, prompt=12, completion=tokens - 12 - TEMPLATE_TOKENS))
    lines = alone(Race("", "sft", BATCH, [], ours).megalign(folder, model, steps, math.inf)).lines[1:]
    speed = statistics.median(line["tokens"] / line["seconds"] for line in lines)
    print(f"| {name}, SFT | MFU {spread([100 * line['mfu'] for line in lines], 1, '%')} | {speed:,.0f} tokens/s |")

    answer, race = tokens // 16, Race("", "dpo", BATCH, [], ours)
    write_rows(folder, random_rows(steps * BATCH, prompt=tokens - 3 * answer, chosen=answer, rejected=answer))
    fast = alone(race.megalign(folder, model, steps, math.inf))
    peer = alone(race.trl(folder, model, steps, math.inf, {"bf16": True}))
    memory = " / ".join(f"{each.lines[-1].get('peak_memory', each.peak_gb):.1f}" for each in (fast, peer))
    gap = disagreement(fast, peer)
    print(f"| {name}, DPO | {spread(ratios(peer, fast), 2, 'x')} TRL | {memory} GiB | steps differ by {gap:.0e} |")
    return gap <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["Qwen3-0.6B", "Qwen3-4B"])
    parser.add_argument("--tokens", type=int, default=4096, help="of a row")
    parser.add_argument("--steps", type=int, default=6, help="the first is not counted")
    args = parser.parse_args()
    if torch.cuda.device_count() != 1 and args.shapes != ["tiny"]:
        sys.exit("this needs exactly one GPU: set CUDA_VISIBLE_DEVICES, or try the script itself with --shapes tiny")
    agreed = []
    for name in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            agreed.append(measure(Path(folder), name, args.tokens, args.steps))
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
