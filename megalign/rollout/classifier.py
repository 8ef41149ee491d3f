"""A reward that is a Hugging Face sequence classifier, with its own tokenizer."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from megalign.bridge.checkpoint import TOKENIZER_FILES, locate, reading
from megalign.data.prompts import Prompt
from megalign.errors import RewardError, UserError, first_line
from megalign.platform.device import device, dtype_of, is_out_of_memory
from megalign.rollout.settings import Reward

BATCH_TOKENS = 16384


class ClassifierReward:
    """The score is a one-score model's output, or the probability of a label. The model rests in host memory."""

    def __init__(self, reward: Reward) -> None:
        self.reward, folder = reward, locate(reward.source, False)
        with reading(f"the reward model {reward.source}"):
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if not any((folder / name).is_file() for name in [*TOKENIZER_FILES, "vocab.txt", "vocab.json"]):
                raise UserError(f"rewards: {reward.source} has no tokenizer")
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, truncation_side="left")
        kinds = self.config.architectures or []
        if not all(kind.endswith("ForSequenceClassification") for kind in kinds):
            raise UserError(f"rewards: {reward.source} is a {kinds[0]}, not a sequence classifier")
        labels = {str(label).lower(): int(index) for index, label in self.config.id2label.items()}
        self.label = labels.get((reward.label or "").lower())
        if self.label is None and (reward.label or len(labels) > 1):
            raise UserError(
                f"rewards.label must be one of {', '.join(self.config.id2label.values())}, for {reward.source}"
            )
        self.reads_prompt = reward.reads == "both" if reward.reads else len(labels) == 1
        self.limit = min(self.tokenizer.model_max_length, getattr(self.config, "max_position_embeddings", 2**31))

    @cached_property
    def model(self) -> Any:
        logging.disable_progress_bar()
        source, folder = self.reward.source, Path(self.reward.source).expanduser()
        with reading(f"the reward model {source}"):
            model, found = AutoModelForSequenceClassification.from_pretrained(
                folder if folder.is_dir() else source,
                dtype=dtype_of("auto"),
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(found["missing_keys"]):
            raise UserError(f"rewards: {source} lacks {len(missing)} of its tensors, such as {missing[0]}")
        return model.eval()

    def start(self) -> None:
        _ = self.model

    def submit(self, prompt: Prompt, completions: Sequence[str]) -> Callable[[], list[float]]:
        return partial(self._score, prompt, completions)

    def rest(self) -> None:
        if "model" in vars(self):
            self.model.cpu()

    def close(self) -> None:
        vars(self).pop("model", None)

    def _score(self, prompt: Prompt, completions: Sequence[str]) -> list[float]:
        model, started, scores = self.model.to(device()), time.monotonic(), []
        try:
            texts = [self._encode(prompt, completion) for completion in completions]
            # A decoder finds a text's last token by the pad id. Without one, it can take only one text at a time.
            pad = self.config.get_text_config().pad_token_id
            size = 1 if pad is None else max(1, BATCH_TOKENS // max(len(text["input_ids"]) for text in texts))
            for start in range(0, len(texts), size):
                scores += self._forward(model, texts[start : start + size], pad or 0)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise RewardError(f"raised {type(error).__name__}: {first_line(error)}") from error
        if time.monotonic() - started > self.reward.timeout:
            raise RewardError(f"took over {self.reward.timeout:g} s (rewards.timeout)")
        return scores

    def _encode(self, prompt: Prompt, completion: str) -> dict[str, list[int]]:
        """A text that is too long loses its start."""
        templated = self.reads_prompt and bool(self.tokenizer.chat_template)
        texts = [prompt.text, completion] if self.reads_prompt else [completion]
        if templated:
            chat = [*prompt.chat, {"role": "assistant", "content": completion}]
            texts = [self.tokenizer.apply_chat_template(chat, tools=prompt.tools, tokenize=False)]
        encoded = self.tokenizer(
            *texts, add_special_tokens=not templated, truncation=True, max_length=self.limit, return_attention_mask=True
        )
        return dict(encoded) if encoded["input_ids"] else self._encode(prompt, self.tokenizer.eos_token or ".")

    @torch.no_grad()
    def _forward(self, model: Any, texts: list[dict[str, list[int]]], pad: int) -> list[float]:
        inputs = {
            key: pad_sequence([torch.tensor(text[key]) for text in texts], True, pad * (key == "input_ids")).to(
                device()
            )
            for key in texts[0]
        }
        logits = model(**inputs).logits.float()
        if self.label is None:
            return logits[:, 0].tolist()
        exclusive = logits.shape[-1] > 1 and self.config.problem_type != "multi_label_classification"
        scores = (
            logits
            if self.config.problem_type == "regression"
            else logits.softmax(-1)
            if exclusive
            else logits.sigmoid()
        )
        return scores[:, self.label].tolist()
