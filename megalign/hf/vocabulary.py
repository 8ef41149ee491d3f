"""Give a checkpoint another chat template or additional tokens, and find the tokens that it has never learnt."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoTokenizer

from megalign.data.chat import ChatEncoder
from megalign.data.template import MARKED_TURN, QUESTION
from megalign.errors import UserError, explain_read_errors
from megalign.hf.architecture import EMBEDDING, LM_HEAD
from megalign.hf.checkpoint import EMBEDDING_SAMPLE_ROWS, HfCheckpoint
from megalign.hf.hub import locate_model
from megalign.hf.turns import TOOLS, find_markers

MAX_TEMPLATE_BYTES = 2**20
SPECIAL_TOKEN_PATTERN = re.compile(r"<\|[\w.-]+\|>|<(?:start|end)_of_turn>")
"""The markers of ChatML and of Gemma. They get the first new ids, which stored runs rely on."""
UNTRAINED_DISTANCE = 0.1
"""How near a row must be to another to count as untrained, as a fraction of the rows' median distance from their mean.

The row of `<|im_end|>` is at 0.02 in SmolLM2-135M, and at 0.2 in its instruct model.
"""


def with_tokens(checkpoint: HfCheckpoint, tokens: Sequence[str]) -> HfCheckpoint:
    """Add the tokens that the tokenizer lacks. The embedding matrix grows only once its padding rows are used up."""
    tokenizer = checkpoint.tokenizer()
    known = tokenizer.get_vocab()
    if not (new := [token for token in dict.fromkeys(tokens) if token not in known]):
        return checkpoint
    tokenizer.add_tokens(new, special_tokens=True)
    added = checkpoint.added | dict(zip(new, tokenizer.convert_tokens_to_ids(new), strict=True))
    return replace(checkpoint, added=added).resized(max(checkpoint.config.vocab_size, max(added.values()) + 1))


def with_template(
    checkpoint: HfCheckpoint, source: str, template_kwargs: dict[str, object], all_markers: bool = True
) -> HfCheckpoint:
    """Give the checkpoint the chat template of `source`, which is a template file or another model.

    The template's markers are added as special tokens. Without `all_markers`, only those of `SPECIAL_TOKEN_PATTERN` or
    the other model's special tokens are, which gives the vocabulary of runs that were stored by earlier versions.
    """
    try:
        template, added = _read_template(source)
        checkpoint = replace(checkpoint, template=template, template_kwargs=template_kwargs)
        chats = ChatEncoder(checkpoint.tokenizer(), template_kwargs)
        text = f"{_render_plain_chat(chats)} {template}"
    except (UserError, ValueError) as error:
        raise UserError(f"data.chat_template={source}: {error}") from error
    if added is None:
        tokens = SPECIAL_TOKEN_PATTERN.findall(text)
    else:
        tokens = [token for token, is_special in added.items() if is_special and token in text]
    if all_markers:
        tokens += [marker for marker in find_markers(chats) if added is None or marker in added]
    return with_tokens(checkpoint, tokens)


def untrained_turn_ends(checkpoint: HfCheckpoint) -> list[int]:
    """Return the tokens that end a turn, but which pretraining has left without a row of their own in the head.

    The rows of tokens that never occurred are all alike, or else zero or the mean. No hidden state then makes one of
    those tokens much likelier than the others, so a model cannot learn to stop unless its head is trained.
    """
    if not (tokens := checkpoint.turn_ends):
        return []
    head = checkpoint.tensor(EMBEDDING if checkpoint.architecture.tie_word_embeddings else LM_HEAD)
    sampled = head[:: 1 + len(head) // EMBEDDING_SAMPLE_ROWS].float()
    mean, rows = sampled.mean(0), head[tokens].float()
    parts = [*head.split(EMBEDDING_SAMPLE_ROWS), torch.stack([mean, torch.zeros_like(mean)])]
    distances = torch.cat([torch.cdist(rows, part.float()) for part in parts], dim=1)
    distances[range(len(tokens)), tokens] = torch.inf
    limit = UNTRAINED_DISTANCE * (sampled - mean).norm(dim=1).median()
    return [token for token, nearest in zip(tokens, distances.amin(1), strict=True) if nearest < limit]


def _render_plain_chat(chats: ChatEncoder) -> str:
    """Raise `ValueError` if the template refuses a plain chat both without tools and with them."""
    chat = [QUESTION, MARKED_TURN, QUESTION]
    with suppress(ValueError):
        return chats.render(chat, tools=None, generation_prompt=True)
    return chats.render(chat, TOOLS, generation_prompt=True)


def _read_template(source: str) -> tuple[str | dict[str, str], dict[str, bool] | None]:
    """Return the template. If it comes from a model, also return its added tokens, and whether each is special."""
    path = Path(source).expanduser()
    is_file = path.is_file() or path.suffix.lower() in (".j2", ".jinja", ".jinja2", ".json")
    if not is_file:
        with explain_read_errors("its tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                locate_model(source, trust_remote_code=False), trust_remote_code=False, mistral_format=False
            )
        if not tokenizer.chat_template:
            raise ValueError("that model has no chat template")
        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        return tokenizer.chat_template, added
    with explain_read_errors(path), path.open("rb") as file:
        content = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(content) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"a template may have at most {MAX_TEMPLATE_BYTES:,} bytes")
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        template = json.loads(text)["chat_template"] if path.suffix.lower() == ".json" else text
    if not isinstance(template, str) or "messages" not in template:
        raise ValueError("this is not a Jinja template that uses `messages`")
    return template, None
