"""Encode one row into the groups of samples that a method trains on."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np

from megalign.data.chat import ChatEncoder
from megalign.data.fields import (
    BINARY_LABELS,
    Message,
    as_binary_label,
    as_number,
    content_text,
    mapped_fields,
    plain_keys,
)
from megalign.data.images.loading import ImageLoader
from megalign.data.images.parts import image_parts, map_images
from megalign.data.images.rows import RowImages, other_media
from megalign.data.location import BadRowError, Row, RowLocation, Rows, RowWithoutNulls
from megalign.data.prompts import Prompt, data_source_of
from megalign.data.records import LABEL_KEYS, Answer, Record, read_prompt, read_record, read_tools
from megalign.data.sample import Group, Sample
from megalign.data.settings import Data, RowKind, TraceSettings
from megalign.data.template import NO_VISION_TOWER, keyed_reasoning
from megalign.data.traces import TraceEncoder, stored_trace
from megalign.errors import UserError

ROW_PREVIEW_CHARACTERS = 200
"""How much of a row that has no prompt is tokenised in place of one."""
UNUSABLE = "unusable"
"""The reason given for dropping a bad row under `data.bad_rows=skip`."""
NO_STOP_TOKEN = "a stop token"
"""What is reported as left out of a row that has a scored turn which no stop token ends."""
UNPAIRED_FORMATS = ("completion", "messages", "sharegpt")
"""The formats in which `label` judges the answer. In the others it may be a class, or the answer to a question."""
BAD_ANSWER_LABELS = ("false", "rejected", "undesirable")
"""The values of `label` that mark an answer as bad. Others, such as `no` and `bad`, are often the names of classes."""
REQUIRED_FIELDS = {
    "answer": "one answer",
    "pair": "a chosen and a rejected answer",
    "ranking": "a chosen and a rejected answer, or ranked ones,",
    "rating": "a number in 'label' or 'score'",
    "verdict": "a 'label' of true or false, or a chosen and a rejected answer,",
}
"""What each row kind needs a row to have, in the words of the error message."""


@dataclass(frozen=True)
class EncodedRow:
    """The result of encoding one row."""

    format: str | None
    """The name of the row's format, or None for an unusable row."""
    groups: Sequence[Group | str]
    """The row's groups. A group that was dropped is replaced by the reason."""
    omitted: list[str] = field(default_factory=list)
    """What the chat template leaves out of this row, such as `reasoning`, `tool calls` or `NO_STOP_TOKEN`."""
    error_message: str | None = None
    """What is wrong with an unusable row, beginning with its location."""
    data_source: str | None = None
    """The row's `data_source`, by which evaluations report their metrics."""


@dataclass(frozen=True)
class RowEncoder:
    """The conversion from rows to tokenised groups for one method and model. Every field is part of the cache key."""

    settings: Data
    chat_encoder: ChatEncoder
    row_kind: RowKind
    max_length: int
    vocab_size: int
    reads_margin: bool = False
    """Whether the method reads a row's `margin`."""
    trace: TraceSettings | None = None
    """The trace layout of a tool-augmented reward model, which then replaces the chat template."""
    tools: list[Any] | None = None
    """The tools that are offered with a prompt whose row lists none."""
    reward_model: bool = False
    """Whether the samples are for a reward model, which reads one rendering of the whole chat."""
    needs_prompts: bool = True
    """Whether a row must hold a prompt. One for an environment or an agent need not, since those write their own."""

    def join_text_pairs(self, rows: Rows) -> Rows:
        """Yield the rows, and join two consecutive `text` rows into a pair if the method compares answers.

        NeMo-Aligner's reward data has that form: the chosen text, then the rejected one. Unless `data.bad_rows=skip`, a
        reader's error is raised here.
        """
        pending, has_pairs = None, False
        for location, row in self._check_mapped_columns(rows):
            if isinstance(row, BadRowError):
                # Skipping one half would pair every later text with the wrong one.
                if pending or has_pairs or self.settings.bad_rows == "stop":
                    raise row
                yield location, row
            elif (
                self.row_kind not in ("pair", "ranking") or self.settings.columns or plain_keys(row).keys() != {"text"}
            ):
                if pending:
                    break
                yield location, row
            elif pending:
                yield pending[0], {"chosen": plain_keys(pending[1])["text"], "rejected": plain_keys(row)["text"]}
                pending = None
            else:
                pending, has_pairs = (location, row), True
        if pending:
            raise pending[0].error("this chosen text is not followed by a rejected one")

    def _check_mapped_columns(self, rows: Rows) -> Rows:
        """Yield the rows, then refuse a column of `data.columns` that none of them had.

        A column may be empty in some rows, but one that is empty in all of them has been mistyped.
        """
        columns = self.settings.columns.items()
        unseen, location = {key: column for key, column in columns if column or key != "images"}, None
        for location, row in rows:
            yield location, row
            if unseen and isinstance(row, dict):
                unseen = {key: unseen[key] for key, value in mapped_fields(row, unseen).items() if value is None}
        if location and unseen:
            key, column = next(iter(unseen.items()))
            raise UserError(f"data.columns.{key}={column}: no row of {location.path} has a value there")

    @cached_property
    def images(self) -> RowImages:
        return RowImages(self.settings)

    @property
    def reads_images(self) -> bool:
        """Whether the rows' images are loaded. If not, their columns of images are ignored."""
        return bool(self.chat_encoder.image_processor) and self.images.is_enabled and not self.trace

    def encode(self, location: RowLocation, row: Row | BadRowError, loader: ImageLoader | None = None) -> EncodedRow:
        """Encode one row. A bad row raises an error, or is marked as unusable under `data.bad_rows=skip`.

        Without a `loader`, the samples hold the bytes of any embedded images themselves.
        """
        if isinstance(row, BadRowError):
            return EncodedRow(None, [UNUSABLE], error_message=str(row))
        try:
            if self.reads_images:
                row = self.images.loaded(row, location, loader or ImageLoader(self.settings))
            if self.row_kind == "prompt":
                return self._encode_prompt(location, row) if self.needs_prompts else self._encode_task(location, row)
            record = read_record(row, self.settings)
            if self.row_kind == "answer" and record.ranks is None and self._is_marked_as_bad(record):
                return EncodedRow(record.format, ["marked as a bad answer"])
            self._refuse_templated_prompt(record.prompt, row)
            record, unused = self._record_with_images(record, row)
            selected = self._select_answers(record)
            groups = [self._encode_group(record, values) for values in selected]
            omitted = {
                name
                for values, group in zip(selected, groups, strict=True)
                if not isinstance(group, str)
                for index, sample in zip(values, group, strict=True)
                for name in self._omitted_content(record, index, sample)
            }
        except ValueError as error:
            if self.settings.bad_rows == "stop":
                raise location.error(error) from error
            return self.encode(location, location.error(error))
        return EncodedRow(
            record.format, groups or ["no answer"], sorted(omitted) + unused, data_source=data_source_of(row)
        )

    @cached_property
    def _chats(self) -> ChatEncoder:
        return self.chat_encoder.limited_to(self.max_length)

    def _encode_prompt(self, location: RowLocation, row: Row) -> EncodedRow:
        chat, tools = read_prompt(row, self.settings)
        self._refuse_templated_prompt(chat, row)
        chat, unused = self._chat_with_images(chat, row)
        encoder, tools = self._chats.for_row(row), tools or self.tools
        with_nulls = row.with_nulls if isinstance(row, RowWithoutNulls) else None
        encoded = encoder.encode_prompt_with_images(chat, tools)
        prompt = Prompt.create(encoded.tokens, chat, tools, row, location, with_nulls, encoded.images)
        self._check_ids([prompt])
        if len(prompt.tokens) > self.max_length:
            return EncodedRow("prompts", [f"longer than data.max_length={self.max_length}"])
        return EncodedRow("prompts", [[prompt]], encoder.omitted_content(chat, tools, len(chat)) + unused)

    def _encode_task(self, location: RowLocation, row: Row) -> EncodedRow:
        """Encode a row for an environment or an agent. If it has a usable prompt, rewards can read that."""
        self._chats.for_row(row)
        with suppress(ValueError):
            encoded = self._encode_prompt(location, row)
            if isinstance(encoded.groups[0], list) or self.settings.max_length:
                return encoded
        with_nulls = row.with_nulls if isinstance(row, RowWithoutNulls) else None
        # A sample needs tokens. These stand for the row in `inspect` and `verify`, and are never trained on.
        preview = json.dumps(map_images(row, lambda part: "image"))[:ROW_PREVIEW_CHARACTERS]
        tokens = self._chats.tokenise(preview)["input_ids"][: self.max_length]
        prompt = Prompt.create(tokens, [], read_tools(row, self.settings), row, location, with_nulls)
        return EncodedRow("prompts", [[prompt]])

    def _record_with_images(self, record: Record, row: Row) -> tuple[Record, list[str]]:
        """Put a row's images in its prompt and answers. Also return the warnings about them."""
        answers: list[Answer] = []
        prompt, unused = record.prompt, list[str]()
        for answer in record.answers:
            if isinstance(answer, str):
                answers.append(answer)
                unused = self.images.warnings([], row, self.reads_images)
            else:
                chat, unused = self._chat_with_images(record.prompt + answer, row)
                if answers and prompt != chat[: len(record.prompt)]:
                    raise ValueError("the row's answers do not have the same number of placeholders for images")
                prompt = chat[: len(record.prompt)]
                answers.append(chat[len(record.prompt) :])
        return replace(record, prompt=prompt, answers=answers), unused

    def _chat_with_images(self, chat: list[Message], row: Row) -> tuple[list[Message], list[str]]:
        """Put a row's images in a chat. Also return the warnings about them."""
        if self.reads_images:
            if kind := other_media(chat, row):
                raise ValueError(f"{kind} is not supported, only text and images")
            chat = self.images.placed(chat, row)
        elif image_parts(chat) or (self.settings.columns.get("images") and self.images.column(row)):
            if not self.chat_encoder.image_processor:
                raise ValueError(NO_VISION_TOWER)
            raise ValueError(
                "a tool-augmented reward model cannot read images"
                if self.trace
                else "there is an image, but data.columns.images is empty, which turns images off"
            )
        return chat, self.images.warnings(chat, row, self.reads_images)

    def _is_marked_as_bad(self, record: Record) -> bool:
        """Return whether the label of a row that has one answer says that the answer must not be imitated."""
        preference, tag, label = (
            str(record.fields.get(key)).strip().lower() for key in ("preference", "kto_tag", "label")
        )
        if BINARY_LABELS.get(preference) is False or BINARY_LABELS.get(tag) is False:
            return True
        other_columns = {column.strip().lower() for key, column in self.settings.columns.items() if key != "label"}
        if self.settings.legacy or record.format not in UNPAIRED_FORMATS or "label" in other_columns:
            return False
        return label in BAD_ANSWER_LABELS or label in ("0", "0.0")

    def _refuse_templated_prompt(self, prompt: list[Message], row: Row) -> None:
        """Refuse a prompt that is given as one text, and to which the chat template has been applied already."""
        if self.settings.legacy or self.trace or not prompt:
            return
        text = content_text(prompt[-1]["content"])
        if self._chats.template.is_applied_to(text) and text in [
            *row.values(),
            *mapped_fields(row, self.settings.columns).values(),
        ]:
            raise ValueError(
                "the prompt already holds the chat template's markup, and would get it twice. Give it without the "
                "markup, or join it to each answer in a row that has no prompt, to which no template is applied"
            )

    def _omitted_content(self, record: Record, index: int, sample: Sample) -> list[str]:
        """Return what the chat template has left out of the sample of one answer."""
        answer = record.answers[index]
        if isinstance(answer, str) or self.trace:
            return []
        encoder = self._chats.with_variables(record.template_kwargs)
        first = len(record.prompt) + self._first_scored(record, answer)
        omitted = encoder.omitted_content(record.prompt + answer, record.tools, first, whole=self.reward_model)
        may_be_truncated = self.settings.overlong == "truncate" and max(sample.branch_lengths) == self.max_length
        needs_stop = not self.reward_model and not may_be_truncated
        return [*omitted, NO_STOP_TOKEN] if needs_stop and encoder.has_turn_without_stop(sample) else omitted

    def _select_answers(self, record: Record) -> list[dict[int, dict[str, float]]]:
        """Return one dict per group, which maps the index of each answer in it to that sample's values."""
        row_kind, ranks = self.row_kind, record.ranks
        count = len(record.answers)
        label = next((key for key in LABEL_KEYS if record.fields.get(key, "") != ""), None)
        if not count:
            return []
        if row_kind == "answer" and ranks is None:
            return [{index: {}} for index in range(count)]
        if row_kind == "anything":
            return [{index: {"rank": ranks[index]} if ranks else {} for index in range(count)}]
        if row_kind == "ranking" and ranks:
            return [{index: {"rank": rank} | self._margin(record, 0) for index, rank in enumerate(ranks)}]
        if row_kind == "rating" and ranks and record.is_rated:
            return [{index: {"label": rank} for index, rank in enumerate(ranks)}]
        if row_kind in ("pair", "verdict") and ranks:
            best, worst = int(np.argmax(ranks)), int(np.argmin(ranks))
            if row_kind == "verdict":
                return [{best: {"label": 1}, worst: {"label": 0}}]
            score_gap = ranks[best] - ranks[worst] if record.is_rated else 0
            return [dict.fromkeys((best, worst), self._margin(record, score_gap))]
        if row_kind in ("rating", "verdict") and label and count == 1:
            convert = as_number if row_kind == "rating" else as_binary_label
            return [{0: {"label": float(convert(record.fields[label], label))}}]
        raise ValueError(
            f"this method needs {REQUIRED_FIELDS[row_kind]} per row, but the row is in the {record.format} format"
        )

    def _margin(self, record: Record, default: float) -> dict[str, float]:
        """Return the `margin` value of a sample, or no values if the method does not read one."""
        margin = record.fields.get("margin", "")
        return {"margin": default if margin == "" else as_number(margin, "margin")} if self.reads_margin else {}

    def _encode_group(self, record: Record, values: dict[int, dict[str, float]]) -> Group | str:
        """Return the samples of the answers that `values` selects, or the reason to drop the group."""
        compares = self.row_kind in ("pair", "ranking") or (self.row_kind == "verdict" and record.ranks is not None)
        if compares and len(set(record.ranks or ())) < 2:
            return "no answer is better than another"
        if compares and not self.settings.legacy and _is_empty(record.answers[int(np.argmax(record.ranks or 0))]):
            return "the chosen answer is empty"
        samples = [self._encode_answer(record, index) for index in values]
        self._check_ids(samples)
        limit = self.max_length
        is_too_long = any(max(sample.branch_lengths) > limit for sample in samples)
        if is_too_long and self.settings.overlong == "drop":
            return f"longer than data.max_length={limit}"
        if self.trace is None and self.row_kind != "anything" and not all(sample.scored for sample in samples):
            return f"the prompt fills data.max_length={limit}" if is_too_long else "nothing to score"
        if is_too_long:
            if any(sample.mask.argmax() >= limit or sample.values.get("opening", 0) > limit for sample in samples):
                return f"the prompt fills data.max_length={limit}"
            samples = [sample.truncated(limit) for sample in samples]
        if self.row_kind == "verdict":
            # `room` is the number of tokens that fit after the prompt.
            samples = [sample.with_values(room=limit - sample.mask.argmax()) for sample in samples]
        # With a trace, only the text before it shows whether two answers differ.
        distinct = {
            sample.tokens[: int(sample.values["opening"])].tobytes() if self.trace else sample.prefix_key()
            for sample in samples
        }
        if compares and len(distinct) == 1:
            return "identical answers"
        return [
            sample.with_values(**extra) if extra else sample
            for sample, extra in zip(samples, values.values(), strict=True)
        ]

    def _encode_answer(self, record: Record, index: int) -> Sample:
        answer = record.answers[index]
        if self.trace:
            return self._encode_with_trace(record, index)
        if isinstance(answer, str):
            return self._encode_untemplated(answer, record.answers)
        encoder, start = self._chats.with_variables(record.template_kwargs), self._first_scored(record, answer)
        encode = encoder.encode_for_reward if self.reward_model and not self.settings.legacy else encoder.encode
        return encode(record.prompt + answer[:start], answer[start:], record.tools)

    def _first_scored(self, record: Record, answer: list[Message]) -> int:
        """Return the index in `answer` from which its assistant turns are scored."""
        # A label is about the last answer of its chat.
        only_last = self.settings.turns == "last" or (self.row_kind == "verdict" and record.ranks is None)
        return max(turn for turn, message in enumerate(answer) if message["role"] == "assistant") if only_last else 0

    def _encode_untemplated(self, text: str, texts: Sequence[Answer]) -> Sample:
        """Encode `text`, one of a row's `texts`. If there are several, their common prefix is not scored."""
        tokens = self._chats.encode_document(text)
        start = 0
        if len(texts) > 1:
            sequences: Any = [tokens if each is text else self._chats.encode_document(str(each)) for each in texts]
            start = min(len(commonprefix(sequences)), len(tokens) - 1)
        return Sample(tokens or [0], np.arange(len(tokens) or 1) >= max(1, start))

    @cached_property
    def _trace_encoder(self) -> TraceEncoder:
        assert self.trace
        return TraceEncoder(self.trace, self._chats)

    def _encode_with_trace(self, record: Record, index: int) -> Sample:
        """Encode an answer for a tool-augmented reward model, with the stored trace if it is trained on."""
        answer = record.answers[index]
        encoder = self._trace_encoder
        if isinstance(answer, str):
            raise ValueError("this method needs a question and an answer apart, not one text")
        *chat, last = record.prompt + answer
        is_good = record.ranks is not None and record.ranks[index] == max(record.ranks)
        opening = encoder.opening(chat, record.fields, last["content"], is_good)
        if record.format != "tara" or self.row_kind == "anything":
            return encoder.encode(opening)
        return encoder.encode(opening, *stored_trace(record.fields[("pos_answer", "neg_answer")[index]]))

    def _check_ids(self, samples: Group) -> None:
        if (token := max(sample.tokens.max() for sample in samples)) >= self.vocab_size:
            raise ValueError(f"the tokenizer gives id {token}, but the model has {self.vocab_size} tokens")


def _is_empty(answer: Answer) -> bool:
    """Return whether an answer has no text, reasoning or tool call."""
    if isinstance(answer, str):
        return not answer.strip()
    return not any(
        content_text(each["content"]).strip() or each.get("tool_calls") or keyed_reasoning(each) for each in answer
    )
