"""Rows with pictures, a reward model that reads them, and their results in plain transformers."""

import json
import shutil
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor

from tests.models import EOS, write_rows
from tests.vision import answer_logprobs, picture, prompt_inputs, with_answer

A, B, C = picture(0), picture(1), picture(2, (20, 40))
# The first two prompts have the same words and different pictures.
PROMPTS = [["See ", A, " What?"], ["See ", B, " What?"], ["Both ", C, " and ", A], ["No picture"]]
CHOSEN, REJECTED = ["cat", "a dog", "two", "none"], ["a dog", "cat", "one", "some"]


def write_image_rows(folder, method, swapped=False):
    """Write the prompts with the columns that `method` reads. With `swapped`, pictures A and B change places."""
    folder.mkdir(exist_ok=True)
    names = {A: "a.png", B: "b.png", C: "c.png"}
    for content, name in names.items():
        (folder / name).write_bytes({A: B, B: A}.get(content, content) if swapped else content)
    rows = []
    for number, (parts, chosen, rejected) in enumerate(zip(PROMPTS, CHOSEN, REJECTED, strict=True)):
        row = {"prompt": [{"role": "user", "content": "".join("<image>" if p in names else p for p in parts)}]}
        row["images"] = [names[part] for part in parts if part in names]
        if method in ("dpo", "reward"):
            row |= {"chosen": chosen, "rejected": rejected}
        elif method in ("sft", "distill", "kto"):
            row |= {"completion": chosen} | ({"label": number % 2 == 0} if method == "kto" else {})
        rows.append(row)
    return write_rows(folder / f"{method}.jsonl", rows)


@cache
def processor_of(folder):
    return AutoProcessor.from_pretrained(folder)


def answer_ids(folder, text):
    return [*processor_of(folder).tokenizer.encode(text, add_special_tokens=False), EOS]


def logprobs_of(model, folder, answers):
    """Return the log-probs of the tokens of each prompt's answer, which is a text or token ids."""
    return [
        answer_logprobs(
            model,
            prompt_inputs(processor_of(folder), parts),
            answer_ids(folder, each) if isinstance(each, str) else each,
        )
        for parts, each in zip(PROMPTS, answers, strict=False)
    ]


def save_reward_model(folder, source, **head):
    """Add a random score head to a copy of a vision-language model."""
    shutil.copytree(source, folder)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors = {name: tensor for name, tensor in tensors.items() if "lm_head" not in name}
    tensors["score.weight"] = torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config |= {"architectures": ["AnyForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    config["text_config"] |= {"megalign_scoring": {"pooling": "last"} | head, "id2label": {"0": "LABEL_0"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_without_tower(folder, source):
    """Save a random language model with the layers and the tokenizer of a vision-language model."""
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source).text_config).save_pretrained(folder)
    processor_of(source).tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def scores_of(folder, answers, **options):
    """Score each prompt's answer at its last token, which comes before the pad token. `options` go to the processor."""
    model, score = AutoModel.from_pretrained(folder), load_file(folder / "model.safetensors")["score.weight"]
    assert model.config.text_config.pad_token_id == EOS
    rows = [
        with_answer(prompt_inputs(processor_of(folder), parts, **options), answer_ids(folder, answer))
        for parts, answer in zip(PROMPTS, answers, strict=True)
    ]
    return [(score @ model(**row, use_cache=False).last_hidden_state[0, -2]).item() for row in rows]
