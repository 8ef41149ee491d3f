"""The peer's side of `benchmarks/grpo.py`: TRL's GRPOTrainer, writing `metrics.jsonl` with megalign's keys."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl_dpo import AS_MEGALIGN, StepLog, log

from megalign.rollout.maths import right_answer


class LengthLog(StepLog):
    def on_log(self, args, state, control, logs, **kwargs) -> None:
        if "loss" in logs:
            line = {"loss": logs["loss"], "length": logs["completions/mean_length"]}
            log(args.output_dir, self.started, step=state.global_step, **line)


def math_reward(prompts, completions, answer, **_):
    return right_answer(prompts, [chat[0]["content"] for chat in completions], [{"gold": gold} for gold in answer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--rows", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    for name in ("steps", "batch-size", "samples", "tokens", "microbatch"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.rows.read_bytes().splitlines()]
    chats = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]
    config = GRPOConfig(
        output_dir=str(args.output),
        max_steps=args.steps,
        per_device_train_batch_size=args.microbatch,
        gradient_accumulation_steps=args.batch_size * args.samples // args.microbatch,
        num_generations=args.samples,
        max_completion_length=args.tokens,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        **AS_MEGALIGN,
    )
    args.output.mkdir()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    GRPOTrainer(
        model, math_reward, config, Dataset.from_list(chats), processing_class=tokenizer, callbacks=[LengthLog()]
    ).train()


if __name__ == "__main__":
    main()
