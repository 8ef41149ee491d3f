"""`make demo`: ask a model two questions, train it on `recipes/demo.yaml`, and ask the export the same."""

import subprocess
import sys
from datetime import datetime
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

ROOT = Path(__file__).parents[1]
RECIPE = "recipes/demo.yaml"
QUESTIONS = ["What is the largest ocean?", "How can I learn to cook?"]  # Neither is in the training rows.


def answers(name: str | Path) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    replies = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        replies.append(" ".join(tokenizer.decode(tokens, skip_special_tokens=True).split()))
    return replies


def main() -> None:
    logging.disable_progress_bar()
    output = f"runs/demo-{datetime.now():%Y%m%d-%H%M%S}"
    command = ["megalign", "train", RECIPE, f"output={output}"]
    print("$", *command, flush=True)
    if status := subprocess.run([sys.executable, "-m", *command], cwd=ROOT).returncode:
        sys.exit(status)
    before, after = answers(yaml.safe_load((ROOT / RECIPE).read_text())["model"]), answers(ROOT / output / "model")
    for question, old, new in zip(QUESTIONS, before, after, strict=True):
        print(f"\n{question}\n  before: {old}\n  after:  {new}")


if __name__ == "__main__":
    main()
