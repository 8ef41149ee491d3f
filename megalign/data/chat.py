"""From a chat to token ids and the mask of its assistant turns, through the model's own template."""

from os.path import commonprefix
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from megalign.data.files import SURROGATE
from megalign.data.records import Message
from megalign.data.sample import Sample

MARK = "\ue000megalign\ue000"
MARKED_TURN = {"role": "assistant", "content": MARK}


class ChatEncoder:
    """The ids are always those of the whole chat, rendered once. Rendering its parts only locates the turns."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_kwargs: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = template_kwargs

    def encode(self, prompt: list[Message], answer: list[Message], tools: list[Any] | None = None) -> Sample:
        """Scores all that the template writes for each assistant turn of `answer`, after its generation prompt."""
        chat = prompt + answer
        text = self._render(chat, tools)
        encoded = self._tokenise(text)
        ends = np.array([end for _, end in encoded["offset_mapping"]])
        mask = np.zeros(len(ends), bool)
        for turn in range(len(prompt), len(chat)):
            if chat[turn]["role"] == "assistant" and chat[turn].get("weight") != 0:
                start, stop = self._span(chat, turn, text, tools)
                mask |= (start < ends) & (ends <= stop)
        mask[0] = False
        return Sample(encoded["input_ids"], mask)

    def open_turn(self, chat: list[Message], tools: list[Any] | None) -> list[int]:
        """The ids of a chat and of the generation prompt that follows it."""
        return self._tokenise(self._render(chat, tools, generation_prompt=True))["input_ids"]

    def _tokenise(self, text: str) -> Any:
        if SURROGATE.search(text):
            raise ValueError("the text holds half of a surrogate pair, such as \\ud83d on its own")
        # The template writes the special tokens that the model expects; the tokenizer must not add a second BOS.
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if not encoded["input_ids"]:
            raise ValueError("the chat template made no tokens of this chat")
        return encoded

    def _render(self, chat: list[Message], tools: list[Any] | None, generation_prompt: bool = False) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                chat, tools=tools, tokenize=False, add_generation_prompt=generation_prompt, **self.template_kwargs
            )
        except Exception as error:
            raise ValueError(f"the chat template refuses this chat: {error}") from error
        return str(text)

    def _span(self, chat: list[Message], turn: int, text: str, tools: list[Any] | None) -> tuple[int, int]:
        """The characters of `text` that an assistant turn is scored on."""
        start = None
        try:
            before = self._render(chat[:turn], tools, generation_prompt=True)
            through = text if turn == len(chat) - 1 else self._render(chat[: turn + 1], tools)
        except ValueError:
            pass  # Some templates refuse the opening of a chat that they accept whole.
        else:
            if text.startswith(before):
                start = len(before)
                if text.startswith(through):
                    return start, len(through)

        # The template rewrites earlier turns as a chat grows. See where the whole chat changes when this turn does.
        head, found, tail = self._render([*chat[:turn], MARKED_TURN, *chat[turn + 1 :]], tools).partition(MARK)
        if not found or not text.endswith(tail):
            raise ValueError(f"cannot tell which text the chat template writes for message {turn + 1}")
        closing = self._render([{"role": "user", "content": "?"}, MARKED_TURN], None).partition(MARK)[2]
        if start is None:
            start = len(commonprefix([head, text]))
        return start, len(text) - len(tail) + len(commonprefix([tail, closing]))
