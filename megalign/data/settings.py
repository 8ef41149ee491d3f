"""The settings of the `data` section, and those of a tool-augmented reward model's text."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from megalign.data.images.image import MAX_PIXELS
from megalign.errors import closest_match
from megalign.settings import Settings, one_or_many

Format = Literal[
    "messages",
    "alpaca",
    "completion",
    "preference",
    "openai_preference",
    "nemo_preference",
    "tara",
    "ranked",
    "responses",
    "sharegpt",
    "dolly",
    "response",
    "question",
    "text2text",
    "text",
]
RowKind = Literal["answer", "pair", "ranking", "rating", "verdict", "anything", "prompt"]
"""What a method takes from a row.

`answer` is an answer to imitate. `pair` is the best and the worst answer, and `ranking` is all the ranked answers.
`rating` is answers with numeric labels, and `verdict` is answers labelled as desirable or not. `anything` is whichever
answers the row has. `prompt` is the prompt alone.
"""

FIELDS = {
    *("prompt", "messages", "conversations", "instruction", "input", "context", "history", "question", "problem"),
    *("completion", "output", "response", "answer", "text", "reasoning_content", "system", "tools"),
    *("chosen", "rejected", "chosen_response", "rejected_response", "preferred_output", "non_preferred_output"),
    *("pos_answer", "neg_answer", "ranked", "responses", "scores", "label", "preference", "score", "margin"),
    *("chat_template_kwargs", "images"),
}
"""The names of all the formats' fields, which `data.columns` can map columns to."""

RESERVED_TEMPLATE_KWARGS = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "return_assistant_tokens_mask",
    "tokenize",
    "tools",
}
"""The arguments that `apply_chat_template` consumes itself, instead of passing them to the template."""
DEFAULT_TEMPLATE_DATE = date(2024, 7, 26)
"""The date that a chat template is told it is. Llama's templates write this one when they have no clock."""


class MixPart(Settings):
    """One source in a list of training sources, with its weight if the list is a weighted mix."""

    path: str = Field(min_length=1)
    weight: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | MixPart) else {"path": value}


class TraceFormat(Settings):
    """The layout of a tool-augmented reward model's text. An exported model stores it."""

    use_tools: bool = True
    """Include the trace of tool calls. False trains a plain reward model on the same question and answer."""
    rationale: bool = True
    """End the trace with a rationale. False ends it at `<start_work>`."""
    eos: bool = True
    """End the text with EOS. Without it, a generated rationale may run to the token limit."""
    added_tokens: bool = True
    """Add the three trace markers to the vocabulary as new tokens. False tokenises them as ordinary text. See
    docs/data.md#a-template-for-a-base-model.
    """


class TraceSettings(TraceFormat):
    """The layout of the text, and which parts of it the language-modelling loss covers."""

    learn_observations: bool = True
    """Include the tools' observations in the loss. False keeps them in the text, but masks them."""
    learn_good_answer: bool = False
    """Include the text of the best answer in the loss."""


class Data(Settings):
    """The sources of a run's rows, and how they are read and tokenised."""

    train: Annotated[list[MixPart], Field(min_length=1)] | Annotated[str, Field(min_length=1)] | None = None
    """The training data: a file, a folder, a glob pattern, a Hugging Face dataset, or a weighted list of them. See
    docs/data.md#sources.
    """
    prompts: Annotated[list[str | dict[str, Any]] | None, Field(min_length=1), one_or_many(str)] = None
    """The prompts of an online method, as a list of texts or of rows, in place of `data.train`."""
    eval: float | str | dict[str, str] | None = None
    """The evaluation data: a source, named sources (`data.eval.math=FILE`), or a fraction of `data.train` to hold out.
    """
    format: Format | None = None
    """The format of the rows. By default it is detected for each row. See docs/data.md#formats."""
    columns: dict[str, str] = {}
    """A mapping from a format's field to the column that holds it, such as `data.columns.prompt=query`."""
    turns: Literal["all", "last"] = "all"
    """Which assistant turns the loss covers: `all`, or only the `last`."""
    history: Literal["inference", "whole"] = "inference"
    """The context of each assistant turn: the prompt that `inference` would build, or one rendering of the `whole`
    chat. See docs/chat_templates.md#one-rendering-of-the-whole-chat.
    """
    markers: Literal["text", "control"] = "text"
    """What a special token that is typed into a message becomes: ordinary `text`, or a `control` token. See
    docs/chat_templates.md#markers-in-messages.
    """
    chat_template: str | None = Field(None, min_length=1)
    """A template file or another model, whose chat template replaces the model's own. See
    docs/data.md#a-template-for-a-base-model.
    """
    cache: str | None = Field(None, min_length=1)
    """The folder for tokenised data, by default `~/.cache/megalign`. See docs/data.md#the-cache."""
    max_length: Annotated[int, Field(ge=2)] | None = None
    """The maximum tokens in a sample, prompt included; by default, the model's context length. For an online method it
    is the maximum tokens in a prompt; by default, the context length minus `rollout.max_new_tokens`.
    """
    overlong: Literal["drop", "truncate"] = "drop"
    """What to do with a row over `data.max_length`: `drop` it, or `truncate` its end. An online method's prompts cannot
    be truncated.
    """
    max_image_tokens: PositiveInt | None = None
    """The most tokens that one image may take, which sets its resolution. By default the model's processor decides. See
    docs/images.md#resolution.
    """
    max_image_pixels: Annotated[int, Field(gt=0, le=2**27)] = MAX_PIXELS
    """An image whose width times its height is more than this is refused before it is decoded."""
    image_urls: bool = False
    """Download the images that rows give as `http` or `https` URLs. Otherwise such a row is refused."""
    bad_rows: Literal["stop", "skip"] = "stop"
    """What to do with a row that cannot be used: `stop` the run, or `skip` the row and count it."""
    shuffle: bool = True
    """Shuffle the rows anew in each epoch."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `data.template_kwargs.enable_thinking=false`. A row's own
    `chat_template_kwargs` override them.
    """
    template_date: date | None = None
    """The date that a chat template writes as today's, such as `2026-01-31`. By default it is 2024-07-26."""
    legacy: bool = False
    """Encode the rows as the first release did. A run that was started by that release sets this when it resumes. See
    docs/chat_templates.md#runs-of-the-first-release.
    """

    @field_validator("eval", mode="before")
    @classmethod
    def _fraction_or_files(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("give each of several sets a name, as in data.eval.math=FILE data.eval.code=FILE")
        try:
            fraction = float(value)
        except (TypeError, ValueError):
            return value
        if not 0 < fraction < 1:
            raise ValueError("a fraction to hold out lies between 0 and 1")
        return fraction

    @field_validator("train", mode="before")
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        if value in ("", []):
            raise ValueError("name a file, a folder or a dataset")
        return value

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, value: Any) -> Any:
        if isinstance(value, list) and len({part.weight is None for part in value}) > 1:
            raise ValueError("give every part of a mix a weight, or none")
        return value

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, value: dict[str, str]) -> dict[str, str]:
        for name in value.keys() - FIELDS:
            raise ValueError(
                f"{name} is no field of a format; the nearest is {closest_match(name, FIELDS)}, as in prompt=COLUMN"
            )
        return value

    @field_validator("template_kwargs")
    @classmethod
    def _no_reserved_names(cls, value: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(RESERVED_TEMPLATE_KWARGS & value.keys()):
            raise ValueError(f"{reserved[0]} is set by megalign")
        return value
