"""TRL's side of a race, writing `metrics.jsonl` with megalign's keys. Its one argument is a JSON object."""

import json
import sys
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset, Image, List
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)

AS_MEGALIGN = {
    "lr_scheduler_type": "constant",
    "pad_to_multiple_of": None,
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": not torch.cuda.is_available(),
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
IN_ORDER = {"max_length": None, "train_sampling_strategy": "sequential"}


def log(output: str, started: float, **line: float) -> None:
    memory = {"peak_memory": torch.cuda.max_memory_allocated() / 2**30} if torch.cuda.is_available() else {}
    with Path(output, "metrics.jsonl").open("a") as file:
        print(json.dumps(line | memory | {"seconds": time.perf_counter() - started}), file=file)


class StepLog(TrainerCallback):
    def on_step_begin(self, *args, **kwargs) -> None:
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs, **kwargs) -> None:
        if "loss" in logs:
            log(args.output_dir, self.started, loss=logs["loss"], grad_norm=logs["grad_norm"])


class Dpo(trl.DPOTrainer):
    """Logs the time of a reference pass made ahead, in lines without a loss."""

    def compute_ref_log_probs(self, *args, **kwargs):
        started = time.perf_counter()
        result = super().compute_ref_log_probs(*args, **kwargs)
        log(self.args.output_dir, started)
        return result


class Replay(TrainerCallback):
    """Has megalign's answers to a step's prompts at hand before that step is timed, so that the losses compare."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def on_step_begin(self, args, state, control, **kwargs) -> None:
        while not (path := Path(self.folder, f"answers_{state.global_step + 1}.json")).exists():
            time.sleep(0.05)
        self.tokens, self.rewards = json.loads(path.read_bytes())


def grpo(model, config, replay: Replay, generates: bool, **rest):
    class Grpo(trl.GRPOTrainer):
        def _generate_single_turn(self, *args):
            if generates:
                super()._generate_single_turn(*args)
            return replay.tokens, None, None

    def reward(**_):
        return replay.rewards

    return Grpo(model, reward, trl.GRPOConfig(shuffle_dataset=False, **config), **rest)


def main(
    method: str,
    model: str,
    rows: str,
    config: dict,
    answers: str = "",
    generates: bool = True,
    image_side: int | None = None,
) -> None:
    def load(kind=AutoModelForCausalLM):
        if image_side:
            loaded = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
            for tower in (loaded.model.vision_model, loaded.model.connector):
                tower.requires_grad_(False)
            return loaded
        return kind.from_pretrained(model, dtype=torch.float32)

    config = AS_MEGALIGN | config
    Path(config["output_dir"]).mkdir()
    rest = {
        "train_dataset": Dataset.from_list([json.loads(line) for line in Path(rows).read_bytes().splitlines()]),
        "processing_class": AutoTokenizer.from_pretrained(model),
        "callbacks": [StepLog()],
    }
    if image_side:
        rest["train_dataset"] = rest["train_dataset"].cast_column("images", List(Image()))
        rest["processing_class"] = AutoProcessor.from_pretrained(model, size={"longest_edge": image_side})
    if method in ("sft", "dpo"):
        # megalign scores an answer through its stop token. TRL would also score the line break that follows it.
        template = rest["processing_class"].chat_template
        rest["processing_class"].chat_template = (
            "{% set text %}" + template + "{% endset %}{{ text if add_generation_prompt else text.rstrip() }}"
        )
    if method == "sft":
        trainer = trl.SFTTrainer(load(), trl.SFTConfig(**IN_ORDER | config), **rest)
    elif method == "reward":
        trainer = trl.RewardTrainer(
            load(AutoModelForSequenceClassification), trl.RewardConfig(**IN_ORDER | config), **rest
        )
    elif method == "dpo":
        reference = None if config.get("precompute_ref_log_probs") else load()
        trainer = Dpo(load(), reference, trl.DPOConfig(**IN_ORDER | config), **rest)
    else:
        rest["callbacks"].insert(0, replay := Replay(answers))
        trainer = grpo(load(), config, replay, generates, **rest)
    trainer.train()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
