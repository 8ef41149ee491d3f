"""The `data` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from megalign.settings import Settings, one_or_many

Format = Literal["messages", "alpaca", "completion", "preference"]

# What `apply_chat_template` would take for itself, instead of handing it to the template.
RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "return_assistant_tokens_mask",
    "tokenize",
    "tools",
}


class Data(Settings):
    train: str | None = Field(None, min_length=1)
    prompts: Annotated[list[str | dict[str, Any]] | None, Field(min_length=1), one_or_many(str)] = None
    """In place of `train`, for an online method: texts, or whole rows."""
    eval: float | str | dict[str, str] | None = None
    """A file, files by name, or the fraction of `train` to hold out."""
    format: Format | None = None
    max_length: Annotated[int, Field(ge=2)] | None = None
    overlong: Literal["drop", "truncate"] = "drop"
    shuffle: bool = True
    template_kwargs: dict[str, Any] = {}

    @field_validator("eval", mode="before")
    @classmethod
    def _fraction_or_files(cls, value: Any) -> Any:
        try:
            fraction = float(value)
        except (TypeError, ValueError):
            return value
        if not 0 < fraction < 1:
            raise ValueError("a fraction to hold out lies between 0 and 1")
        return fraction

    @field_validator("template_kwargs")
    @classmethod
    def _only_for_the_template(cls, value: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(RESERVED & value.keys()):
            raise ValueError(f"{taken[0]} is set by megalign")
        return value
