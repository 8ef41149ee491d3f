"""Turn a chat into token ids and a loss mask over its assistant turns, using the model's chat template."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from os.path import commonprefix
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from transformers import PreTrainedTokenizerBase

from megalign.data.fields import Message, content_text
from megalign.data.images.image import Image, ImageSpan
from megalign.data.images.parts import chat_images, image_parts
from megalign.data.images.processor import ImageProcessor
from megalign.data.location import Row
from megalign.data.markers import ESCAPE, Escaper, MarkerTokenizer, Tokens, refuse_surrogates
from megalign.data.omissions import OmissionFinder
from megalign.data.records import read_template_kwargs
from megalign.data.sample import Sample
from megalign.data.settings import DEFAULT_TEMPLATE_DATE, Data
from megalign.data.template import MARK, MARKED_TURN, ChatTemplate
from megalign.data.turns import ChatTurns, EditedText, TurnText


@dataclass(frozen=True)
class EncodedChat:
    """The token ids of a chat, and the place of each of its images among them."""

    tokens: list[int]
    images: tuple[ImageSpan, ...] = ()


class ChatEncoder:
    """A tokenizer together with the variables of its chat template, and the tokens that stop generation."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_kwargs: dict[str, Any],
        stop_tokens: Collection[int] | None = None,
        settings: Data | None = None,
        image_processor: ImageProcessor | None = None,
    ) -> None:
        """Make an encoder. By default the only stop token is the tokenizer's EOS, and chats with images are refused."""
        self.tokenizer, self.template_kwargs, self.image_processor = tokenizer, template_kwargs, image_processor
        self.settings = settings or Data.model_construct()
        self._whole_history = self.settings.legacy or self.settings.history == "whole"
        self._markers_as_text = not self.settings.legacy and self.settings.markers == "text"
        stops = [tokenizer.eos_token_id] if stop_tokens is None else stop_tokens
        self.stop_tokens = sorted(token for token in stops if token is not None)
        self.marker_tokenizer = MarkerTokenizer(tokenizer, self.stop_tokens)
        self.max_tokens: int | None = None
        """If set, a very long text is tokenised only until it is known to have more tokens than this."""
        stop_texts = [str(tokenizer.decode([token])) for token in self.stop_tokens]
        day = self.settings.template_date or DEFAULT_TEMPLATE_DATE
        self._new_template = partial(
            ChatTemplate,
            tokenizer,
            day=day,
            stops=stop_texts,
            image_processor=image_processor,
            is_replaced=bool(self.settings.chat_template),
        )
        self.template = self._new_template(template_kwargs)
        self._omissions = OmissionFinder(self.template)

    @classmethod
    def for_data(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        data: Data,
        stop_tokens: Collection[int] | None,
        image_processor: ImageProcessor | None = None,
    ) -> Self:
        """Return the encoder that a run's `data` settings describe."""
        return cls(tokenizer, data.template_kwargs, stop_tokens, data, image_processor)

    def limited_to(self, max_tokens: int) -> Self:
        """Return a copy for a caller that drops or truncates whatever is longer than `max_tokens`."""
        encoder = copy.copy(self)
        encoder.max_tokens = max_tokens
        vars(encoder).pop("_with_variables", None)
        return encoder

    def for_row(self, row: Row) -> Self:
        """Return the encoder for a row, whose `chat_template_kwargs` override the run's variables."""
        return self if self.settings.legacy else self.with_variables(read_template_kwargs(row, self.settings))

    def with_variables(self, variables: dict[str, Any]) -> Self:
        """Return the encoder with a row's template variables in place of the run's."""
        return self._with_variables(json.dumps(variables)) if variables and not self.settings.legacy else self

    @cached_property
    def _with_variables(self) -> Callable[[str], Any]:
        """A function from a row's variables, in JSON, to its encoder. It is cached, so a template is probed once."""

        def build(variables: str) -> ChatEncoder:
            encoder = copy.copy(self)
            encoder.template_kwargs = self.template_kwargs | self._escape(json.loads(variables))
            encoder.template = self._new_template(encoder.template_kwargs)
            vars(encoder).update(_omissions=OmissionFinder(encoder.template))
            # The copy must add further variables to its own, and not to those of `self`.
            vars(encoder).pop("_with_variables", None)
            return encoder

        return lru_cache(build)

    def encode(self, prompt: list[Message], answer: list[Message], tools: list[Any] | None = None) -> Sample:
        """Tokenise `prompt + answer`, and score the assistant turns of `answer`.

        Each turn follows the prompt that inference would build, and is scored through its stop token. Where the
        template rewrites the history, the sample gets a new branch.
        """
        chat, tools = self._prepare(prompt + answer), self._escape(tools)
        if any(each["role"] == "assistant" and ESCAPE in str(each.get("content")) for each in chat):
            # A template may refuse markers in an assistant's content, and it would not see the escaped ones.
            self.render([_as_typed(message) for message in chat], tools)
        turns = _scored_turns(chat, len(prompt))
        if self._whole_history or not turns:
            text = self.render(chat, tools)
            sample = self._sample_of_spans(text, [self._scored_span(chat, turn, text, tools) for turn in turns])
        else:
            sample = self._sample_of_turns(ChatTurns(self.template, chat, tools).texts(turns))
        return self._with_images(sample, chat)

    def encode_for_reward(self, prompt: list[Message], answer: list[Message], tools: list[Any] | None) -> Sample:
        """Tokenise one rendering of the whole chat, as a reward model reads it. The mask only shows what is prompt."""
        chat, tools = self._prepare(prompt + answer), self._escape(tools)
        text = self.render(chat, tools)
        first_turn = next(index for index in range(len(prompt), len(chat)) if chat[index]["role"] == "assistant")
        try:
            start = len(commonprefix([text[:-1], self.render(chat[:first_turn], tools, generation_prompt=True)]))
        except ValueError:
            start = 0
        return self._with_images(self._sample_of_spans(text, [(start, len(text))]), chat)

    def encode_whole(self, chat: list[Message], tools: list[Any] | None) -> list[int]:
        """Return the token ids that a reward model is trained on for `chat`, and so must be given to score it.

        The list is empty if the template writes nothing, as one that writes only the answer does for an empty answer.
        """
        text = self.render(self._prepare(chat), self._escape(tools))
        return self._tokenise_rendered(text)[0] if text else []

    def encode_prompt(self, chat: list[Message], tools: list[Any] | None) -> list[int]:
        """Return the token ids of `chat`, followed by those of the generation prompt."""
        return self._tokenise_rendered(self.render_prompt(chat, tools))[0]

    def encode_whole_with_images(self, chat: list[Message], tools: list[Any] | None) -> EncodedChat:
        """Return the ids of `encode_whole` together with the spans of the chat's images."""
        tokens = self.encode_whole(chat, tools)
        return EncodedChat(tokens, self.locate_images(tokens, chat_images(chat)))

    def encode_prompt_with_images(self, chat: list[Message], tools: list[Any] | None) -> EncodedChat:
        """Return the ids of `encode_prompt` together with the spans of the chat's images."""
        tokens = self.encode_prompt(chat, tools)
        return EncodedChat(tokens, self.locate_images(tokens, chat_images(chat)))

    def locate_images(self, tokens: ArrayLike, images: list[Image]) -> tuple[ImageSpan, ...]:
        """Return the spans of a chat's `images` in `tokens`, `[length]`, which may end before some of them.

        If `max_tokens` has ended the tokens within an image, its span runs to their end, so truncation removes it.
        """
        if not images:
            return ()
        assert self.image_processor
        if self.image_processor.image_token not in self.marker_tokenizer.markers:
            raise ValueError(f"the tokenizer lacks the model's image token, {self.image_processor.image_token}")
        tokens = np.asarray(tokens)
        indices = np.flatnonzero(tokens == self.image_processor.image_token)
        ends = np.cumsum([0, *(self.image_processor.layout(image).tokens for image in images)])
        whole = int(np.searchsorted(ends, len(indices), "right")) - 1
        if ends[whole] == len(indices):
            return self.image_processor.locate(tokens, images[:whole])
        if whole == len(images) or self.max_tokens is None or len(tokens) <= self.max_tokens:
            raise ValueError(f"the text has {len(indices)} image tokens, but its images take {ends[-1]}")
        start = int(indices[ends[whole]])
        unfinished = ImageSpan(images[whole], start, len(tokens))
        return *self.image_processor.locate(tokens[:start], images[:whole]), unfinished

    def render_prompt(self, chat: list[Message], tools: list[Any] | None) -> str:
        """Return the text that `encode_prompt` tokenises, in which markers that were typed are escaped."""
        return self.render(self._prepare(chat), self._escape(tools), generation_prompt=True)

    def encode_document(self, text: str) -> list[int]:
        """Return the token ids of untemplated text, with the tokenizer's special tokens and a final EOS."""
        has_bos = text.startswith(self.tokenizer.bos_token or MARK)
        tokens, end = self.tokenise(text, add_special_tokens=not has_bos)["input_ids"], self.tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    def render(self, chat: list[Message], tools: list[Any] | None, generation_prompt: bool = False) -> str:
        """Return `chat` as the template writes it. Raise `ValueError` if the template is missing or refuses it."""
        return self.template.render(chat, tools, generation_prompt)

    @property
    def closing(self) -> str:
        """The text that the template writes after an assistant message's content, such as an end-of-turn token."""
        return self.template.closing

    def tokenise(self, text: str, **options: bool) -> Any:
        """Call the tokenizer, but raise `ValueError` for a lone surrogate, which it cannot encode."""
        refuse_surrogates(text)
        return self.tokenizer(self.marker_tokenizer.shortened(text, self.max_tokens), verbose=False, **options)

    def has_turn_without_stop(self, sample: Sample) -> bool:
        """Return whether one of a sample's runs of scored tokens has no stop token."""
        runs, stops = re.finditer(b"\x01+", sample.mask.tobytes()), set(self.stop_tokens)
        return any(stops.isdisjoint(sample.tokens[run.start() : run.end()].tolist()) for run in runs)

    def omitted_content(
        self, chat: list[Message], tools: list[Any] | None, first_scored: int = 0, whole: bool = False
    ) -> list[str]:
        """Return the kinds of content, such as `reasoning`, that the chat has but its sample lacks.

        Turns are scored from the index `first_scored` on, and a chat with nothing after it is a prompt. With `whole`,
        the chat is rendered once.
        """
        turns = _scored_turns(chat, first_scored)
        return self._omissions.find(chat, tools, turns, first_scored == len(chat), whole or self._whole_history)

    def _escape(self, value: Any) -> Any:
        """Return a value in which no text is a control marker, unless messages are meant to hold markers."""
        return (self.marker_tokenizer.escape if self._markers_as_text else _ESCAPE_NOTHING)(value)

    def _prepare(self, chat: list[Message]) -> list[Message]:
        """Escape the markers in a chat.

        An assistant's message keeps its markers, such as `<think>`, unless they begin or end a turn or stand for an
        image.
        """
        prepared = []
        escape = self._escape_image_markers if not self._markers_as_text and image_parts(chat) else self._escape
        for message in chat:
            if message["role"] == "assistant" and self._markers_as_text:
                # The template ends the turn, so a stop token at the end of the content would be written twice.
                content = str(message.get("content")).rstrip()
                stop = next((marker for marker in self._stop_markers if content.endswith(marker)), None)
                message = message | {"content": content.removesuffix(stop)} if stop else message
                # Some templates take an empty list of calls for a turn that calls tools.
                message = {key: value for key, value in message.items() if value or key != "tool_calls"}
                prepared.append(self._escape_turn_markers(message))
            elif isinstance(content_parts := message.get("content"), list):
                parts = [part if part["type"] == "image" else escape(part) for part in content_parts]
                prepared.append(escape(message | {"content": ""}) | {"content": parts})
            else:
                prepared.append(escape(message))
        return prepared

    @cached_property
    def _stop_markers(self) -> list[str]:
        return [marker for token, marker in self.marker_tokenizer.markers.items() if token in self.stop_tokens]

    @cached_property
    def _escape_turn_markers(self) -> Escaper:
        between_turns = f"{self.template.before_next_question} {self.tokenizer.bos_token}"
        markers = [marker for marker in self.marker_tokenizer.markers.values() if marker in between_turns]
        return Escaper({*markers, *self._stop_markers, *self._image_markers})

    @cached_property
    def _image_markers(self) -> list[str]:
        """The image token, and Gemma's placeholder for it. If one is typed, it must not be taken for an image's."""
        if self.image_processor is None:
            return []
        image_token = self.marker_tokenizer.markers.get(self.image_processor.image_token)
        return [str(each) for each in (image_token, getattr(self.tokenizer, "boi_token", None)) if each]

    @cached_property
    def _escape_image_markers(self) -> Escaper:
        return Escaper(self._image_markers)

    def _with_images(self, sample: Sample, chat: list[Message]) -> Sample:
        """Give a sample the spans of its chat's images. Each branch has those that come before its last turn."""
        if not (images := chat_images(chat)):
            return sample
        return Sample.from_branches(
            Sample(branch.tokens, branch.mask, images=self.locate_images(branch.tokens, images))
            for branch in sample.branches()
        )

    def _tokenise_rendered(self, text: str) -> Tokens:
        ids, offsets = self.marker_tokenizer.encode(text, self.max_tokens)
        if not ids:
            raise ValueError("the chat template made no tokens of this chat")
        return ids, offsets

    def _sample_of_turns(self, turns: list[TurnText]) -> Sample:
        """Tokenise each turn after its prompt, and store only the tokens that the previous branch does not have.

        The tokens before a marker do not depend on the text after it. So a prompt is tokenised only from the last
        marker that it shares with the previous prompt.
        """
        tokens: list[int] = []
        mask: list[bool] = []
        forks: list[tuple[int, int]] = []
        prompt, branch = EditedText(), list[int]()
        markers: list[tuple[int, int, int]] = []  # The token index, the start and the end of the prompt's markers.
        for turn in turns:
            while markers and markers[-1][2] > turn.kept:
                markers.pop()
            first, start, _ = markers.pop() if markers else (0, 0, 0)
            prompt.replace_end(turn.kept, turn.added)
            text = prompt.after(start)
            ids, offsets = self.marker_tokenizer.encode(text, self.max_tokens)
            markers += [
                (first + index, start + offsets[index][0], start + offsets[index][1])
                for index in self.marker_tokenizer.find_markers(text, ids, offsets)
            ]
            sequences: Any = [branch[first:], ids]
            shared = first + len(commonprefix(sequences))
            if shared < len(branch):
                forks.append((len(tokens), shared))
            branch[first:] = ids
            tokens += branch[shared:]
            mask += [False] * (len(branch) - shared)

            first, start, _ = markers[-1] if markers else (0, 0, 0)
            answer, scored = self._tokenise_answer(prompt.after(start), branch[first:], turn)
            # Nothing predicts the first token of a sequence, so it cannot be scored even if the prompt is empty.
            mask += [index < scored and bool(index or branch) for index in range(len(answer))]
            tokens += answer
            branch += answer
        if not tokens:
            raise ValueError("the chat template made no tokens of this chat")
        return Sample(tokens, mask, forks=forks)

    def _tokenise_answer(self, before: str, before_ids: list[int], turn: TurnText) -> tuple[list[int], int]:
        """Return the ids of a turn after the end of its prompt, `before`, and how many of them are scored.

        A model cannot change its prompt's tokens. If the tokenizer would merge the last one with the answer's start,
        the answer is tokenised after another text. On its own it might get the space that SentencePiece prepends.
        """

        def contexts() -> Iterator[tuple[str, list[int]]]:
            yield before, before_ids
            yield from ((text, self.marker_tokenizer.encode(text)[0]) for text in ("\n", "0", ""))

        for text, known in contexts():
            ids, offsets = self.marker_tokenizer.encode(text + turn.answer + turn.trailing, self.max_tokens)
            if ids[: len(known)] == known and len(ids) > len(known):
                break
        end = len(text) + len(turn.answer)
        scored = sum(start < end for start, _ in offsets[len(known) :]) if turn.trailing else len(ids) - len(known)
        return ids[len(known) :], scored

    def _sample_of_spans(self, text: str, spans: list[tuple[int, int]]) -> Sample:
        """Tokenise `text`, and score the tokens that end in one of the `spans` of characters."""
        ids, offsets = self._tokenise_rendered(text)
        ends = np.array([end for _, end in offsets])
        mask = np.zeros(len(ends), bool)
        for start, stop in spans:
            mask |= (start < ends) & (ends <= stop)
        mask[0] = False
        return Sample(ids, mask)

    def _scored_span(self, chat: list[Message], turn: int, text: str, tools: list[Any] | None) -> tuple[int, int]:
        """Return the start and end of the scored part of `chat[turn]`, in the rendering `text` of the whole chat."""
        start = None
        try:
            before = self.render(chat[:turn], tools, generation_prompt=True)
            up_to_turn = text if turn == len(chat) - 1 else self.render(chat[: turn + 1], tools)
        except ValueError:
            pass  # Some templates refuse the opening of a chat that they accept whole.
        else:
            if text.startswith(before):
                start = len(before)
                if text.startswith(up_to_turn):
                    return start, len(up_to_turn)

        # The template rewrites earlier turns as a chat grows. See where the whole chat changes when this turn does.
        head, separator, tail = self.render([*chat[:turn], MARKED_TURN, *chat[turn + 1 :]], tools).partition(MARK)
        if not separator or not text.endswith(tail):
            raise ValueError(f"cannot tell which text the chat template writes for message {turn + 1}")
        if start is None:
            start = len(commonprefix([head, text]))
        return start, len(text) - len(tail) + len(commonprefix([tail, self.closing]))


_ESCAPE_NOTHING = Escaper([])


def _as_typed(message: Message) -> Message:
    """Return a message without its images and, if it is an assistant's, without the escapes in its text."""
    text = content_text(message["content"])
    return message | {"content": text.replace(ESCAPE, "") if message["role"] == "assistant" else text}


def _scored_turns(chat: list[Message], first: int) -> list[int]:
    """Return the indices, from `first` on, of the assistant messages that are to be learnt."""
    return [
        index
        for index in range(first, len(chat))
        if chat[index]["role"] == "assistant" and chat[index].get("weight") != 0
    ]
