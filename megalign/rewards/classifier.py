"""Score answers with a Hugging Face sequence classifier, which has its own tokenizer."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import logging

from megalign.data.chat import ChatEncoder
from megalign.data.fields import Message, content_text
from megalign.data.images.processor import processor_template
from megalign.data.prompts import Prompt, last_question
from megalign.errors import RewardError, UserError, explain_read_errors, first_line
from megalign.hf.checkpoint import TOKENIZER_FILES, stored_reward_head
from megalign.hf.hub import locate_model
from megalign.hf.run_checkpoints import description_folder, folder_with_weights
from megalign.hf.settings import RewardHead
from megalign.platform.device import device, dtype_of, is_out_of_memory, without_cudnn_attention
from megalign.platform.thread_pool import DaemonThreadPool
from megalign.rewards.pending import PendingScores
from megalign.rewards.settings import RewardSource

BATCH_TOKENS = 16384
CLOSE_TIMEOUT_SECONDS = 10


@lru_cache
def _chat_encoder(tokenizer: Any) -> ChatEncoder:
    """Return the encoder that a reward model is trained with, so that it scores the ids that it has learnt from."""
    return ChatEncoder(tokenizer, {})


def without_images(chat: list[Message]) -> list[Message]:
    """Return a chat's text alone, for a reward that cannot see images."""
    return [
        message | {"content": content_text(message["content"])} if isinstance(message.get("content"), list) else message
        for message in chat
    ]


def encode(
    tokenizer: Any, max_length: int, chat: list[Message] | None, tools: list[Any] | None, completion: str
) -> dict[str, list[int]]:
    """Tokenise a completion for a classifier, after its prompt `chat` if one is given.

    A text longer than `max_length` loses its start, provided that the tokenizer has `truncation_side="left"`.
    """
    templated = bool(chat and tokenizer.chat_template)
    if chat and templated:
        messages = [*chat, {"role": "assistant", "content": completion}]
        if tokenizer.is_fast and (ids := _chat_encoder(tokenizer).encode_whole(messages, tools)[-max_length:]):
            return {"input_ids": ids, "attention_mask": [1] * len(ids)}
        texts = [tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)]
    else:
        texts = [last_question(chat), completion] if chat else [completion]
    options = {"truncation": True, "max_length": max_length, "return_attention_mask": True}
    encoded = tokenizer(*texts, add_special_tokens=not templated, **options)
    return dict(encoded if encoded["input_ids"] else tokenizer(tokenizer.eos_token or ".", **options))


class ClassifierReward:
    """A reward that is the output of a one-score model, or the probability of one label.

    The model runs on a background thread, and is offloaded to the CPU between rollouts.
    """

    reads_images = False

    def __init__(self, reward: RewardSource, precision: str) -> None:
        self.reward, self.precision = reward, precision
        self.thread = DaemonThreadPool()
        self.folder = folder = locate_model(reward.source, trust_remote_code=False)
        with explain_read_errors(f"the reward model {reward.source}"):
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if not any((folder / name).is_file() for name in [*TOKENIZER_FILES, "vocab.txt", "vocab.json"]):
                raise UserError(f"rewards: {reward.source} has no tokenizer")
            self.tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, mistral_format=False, truncation_side="left"
            )
        text_config = self.config.get_text_config()
        stored_head = stored_reward_head(text_config, reward.source)
        self.reward_head = stored_head or RewardHead()
        if stored_head and not self.tokenizer.chat_template and text_config is not self.config:
            self.tokenizer.chat_template = processor_template(folder)
        architectures = self.config.architectures or []
        if not all(name.endswith("ForSequenceClassification") for name in architectures):
            raise UserError(f"rewards: {reward.source} is a {architectures[0]}, not a sequence classifier")
        labels = {str(label).lower(): int(index) for index, label in self.config.id2label.items()}
        self.label = labels.get((reward.label or "").lower())
        if self.label is None and (reward.label or len(labels) > 1):
            raise UserError(
                f"rewards.label must be one of {', '.join(self.config.id2label.values())}, for {reward.source}"
            )
        self.reads_prompt = reward.reads == "both" if reward.reads else len(labels) == 1
        self.max_length = min(self.tokenizer.model_max_length, getattr(text_config, "max_position_embeddings", 2**31))

    @property
    def ignored_images(self) -> str | None:
        return "it has no vision tower" if self.reads_prompt and not self.reads_images else None

    @cached_property
    def model(self) -> Any:
        return self._load(AutoModelForSequenceClassification)

    def _load(self, model_class: Any) -> Any:
        logging.disable_progress_bar()
        source, folder = self.reward.source, Path(self.reward.source).expanduser()
        with explain_read_errors(f"the reward model {source}"):
            model, loading_info = model_class.from_pretrained(
                folder_with_weights(description_folder(folder) or folder) if folder.is_dir() else source,
                dtype=dtype_of(self.precision),
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(loading_info["missing_keys"]):
            raise UserError(f"rewards: {source} lacks {len(missing)} of its tensors, such as {missing[0]}")
        return model.eval()

    def start(self) -> None:
        _ = self.model

    def submit(self, prompt: Prompt, completions: Sequence[str]) -> PendingScores[list[float]]:
        if self.model.device != device():
            self.model.to(device())
        future = self.thread.submit(self._score, self.model, prompt, completions)
        # Calls are awaited in order, so the timeout covers only this call's work.
        return PendingScores(future, self._read_scores, self.reward.timeout)

    def offload(self) -> None:
        self.model.cpu()

    def close(self) -> None:
        self.thread.close(CLOSE_TIMEOUT_SECONDS)

    def _read_scores(self, future: Future[list[float]]) -> list[float]:
        try:
            return future.result()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise RewardError(f"raised {type(error).__name__}: {first_line(error)}") from error

    def _score(self, model: Any, prompt: Prompt, completions: Sequence[str]) -> list[float]:
        chat = without_images(prompt.chat) if self.reads_prompt else None
        return self._score_encoded(
            model, [encode(self.tokenizer, self.max_length, chat, prompt.tools, each) for each in completions]
        )

    def _score_encoded(self, model: Any, texts: list[dict[str, list[int]]]) -> list[float]:
        """Return a score for each tokenised text, in padded batches of about `BATCH_TOKENS` tokens."""
        # A decoder model finds each text's last token from the pad id. Without one, its batch size must be 1.
        pad = self.config.get_text_config().pad_token_id
        size = 1 if pad is None else max(1, BATCH_TOKENS // max(len(text["input_ids"]) for text in texts))
        batches = [texts[start : start + size] for start in range(0, len(texts), size)]
        with without_cudnn_attention():
            return [score for batch in batches for score in self._forward(model, batch, pad or 0)]

    @torch.no_grad()
    def _forward(self, model: Any, texts: list[dict[str, list[int]]], pad: int, **inputs: Any) -> list[float]:
        for key in texts[0]:
            rows = [torch.tensor(text[key]) for text in texts]
            padding = pad if key == "input_ids" else 0
            inputs[key] = pad_sequence(rows, batch_first=True, padding_value=padding).to(model.device)
        if self.reward_head.pooling == "mean":
            values = model.score(model.base_model(**inputs).last_hidden_state)[..., 0]
            mask = inputs["attention_mask"]
            return (values.float().where(mask > 0, 0).sum(-1) / mask.sum(-1)).tolist()
        logits = model(**inputs).logits.float()
        if self.label is None or self.config.problem_type == "regression":
            return logits[:, self.label or 0].tolist()
        exclusive = logits.shape[-1] > 1 and self.config.problem_type != "multi_label_classification"
        return (logits.softmax(-1) if exclusive else logits.sigmoid())[:, self.label].tolist()
