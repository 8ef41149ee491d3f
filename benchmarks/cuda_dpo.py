"""DPO in bf16 through the CUDA branch, step by step against TRL in bf16. Without a GPU, megalign's is simulated."""

import argparse
import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.race import Race
from benchmarks.turns import take_turns

LOSS_LIMIT, NORM_LIMIT = 0.02, 0.05


def megalign_on_a_simulated_gpu() -> None:
    from tests.cuda import simulator

    # A CPU is many times slower on the denormal numbers that attention's gradients are full of.
    torch.set_flush_denormal(True)
    simulator.install()
    from megalign.cli.main import main

    main()


def trl_with_a_gpus_matmuls() -> None:
    """Run TRL on the CPU under autocast. Its bf16 matrix multiplications are summed in fp32, as a GPU's are."""
    from benchmarks import peer
    from tests.cuda.simulator.kernels import MATMULS, in_fp32

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.mm.out:
                return kwargs["out"].copy_(in_fp32(torch.mm, *args))
            return in_fp32(operator, *args, **kwargs or {}) if operator in MATMULS else operator(*args, **kwargs or {})

    torch.set_flush_denormal(True)
    with Matmuls(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        peer.main(**json.loads(sys.argv[1]))


def main() -> None:
    from benchmarks.speed import prepared

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with qa_pairs/train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=4, help="in each step")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    race = Race("", "dpo", args.pairs, [], {"precision": "bf16", "optim.lr": args.lr})
    if not torch.cuda.is_available():
        call = "from benchmarks import cuda_dpo; cuda_dpo.{}()".format
        programs = ["-c", call("megalign_on_a_simulated_gpu")], ["-c", call("trl_with_a_gpus_matmuls")]
        race = replace(race, ours=race.ours | {"train.microbatch_tokens": 1024}, programs=programs)
    with prepared(race, args.data / "qa_pairs" / "train.jsonl", args.model, args.steps) as (folder, model):
        ours = race.megalign(folder, model, args.steps, math.inf)
        theirs = race.trl(folder, model, args.steps, math.inf, {"bf16": True, "learning_rate": args.lr})
        take_turns([ours, theirs])
    print("| step | loss | TRL's | difference | gradient norm | TRL's | difference |\n" + "|---" * 7 + "|")
    agreed = True
    for step, (one, other) in enumerate(zip(ours.result().lines, theirs.result().lines, strict=True), 1):
        gaps = {key: one[key] / other[key] - 1 for key in ("loss", "grad_norm")}
        print(f"| {step} |", *(f"{one[key]:.4f} | {other[key]:.4f} | {gap:+.1%} |" for key, gap in gaps.items()))
        agreed &= abs(gaps["loss"]) <= LOSS_LIMIT and abs(gaps["grad_norm"]) <= NORM_LIMIT
    sys.exit(0 if agreed else 1)


if __name__ == "__main__":
    main()
