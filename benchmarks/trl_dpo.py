"""The peer's side of `benchmarks/dpo.py`: TRL's DPOTrainer, writing `metrics.jsonl` with megalign's keys."""

import argparse
import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

AS_MEGALIGN = {
    "lr_scheduler_type": "constant",
    "pad_to_multiple_of": None,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
"""What puts any of TRL's trainers on the same footing."""


def log(output: str, started: float, **line: float) -> None:
    with Path(output, "metrics.jsonl").open("a") as file:
        print(json.dumps(line | {"seconds": time.perf_counter() - started}), file=file)


class StepLog(TrainerCallback):
    def on_step_begin(self, *args, **kwargs) -> None:
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs, **kwargs) -> None:
        if "loss" in logs:
            log(args.output_dir, self.started, step=state.global_step, loss=logs["loss"])


class TimedTrainer(DPOTrainer):
    """Logs the time of a reference pass made ahead, in lines without a loss."""

    def compute_ref_log_probs(self, *args, **kwargs):
        started = time.perf_counter()
        result = super().compute_ref_log_probs(*args, **kwargs)
        log(self.args.output_dir, started)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--beta", type=float, required=True)
    parser.add_argument("--whole-batch", action="store_true")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--reference-ahead", action="store_true")
    args = parser.parse_args()

    def load():
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    pairs = args.batch_size if args.whole_batch else 1
    config = DPOConfig(
        output_dir=str(args.output),
        max_steps=args.steps,
        per_device_train_batch_size=pairs,
        gradient_accumulation_steps=args.batch_size // pairs,
        gradient_checkpointing=args.recompute,
        precompute_ref_log_probs=args.reference_ahead,
        learning_rate=args.lr,
        weight_decay=0.0,
        max_grad_norm=1.0,
        beta=args.beta,
        max_length=None,
        train_sampling_strategy="sequential",
        **AS_MEGALIGN,
    )
    args.output.mkdir()
    trainer = TimedTrainer(
        model=load(),
        ref_model=None if args.reference_ahead else load(),
        args=config,
        train_dataset=Dataset.from_list([json.loads(line) for line in args.rows.read_bytes().splitlines()]),
        processing_class=AutoTokenizer.from_pretrained(args.model),
        callbacks=[StepLog()],
    )
    trainer.train()


if __name__ == "__main__":
    main()
