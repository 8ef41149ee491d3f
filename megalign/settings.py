"""The base class of all settings, and the validators that several of them share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveFloat, model_serializer

MAX_GROUP_SIZE = 4096
"""The limit on the answers to one prompt, both in a row and in a rollout."""


class Settings(BaseModel):
    """An immutable section of settings that refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def narrow_to[S: Settings](settings: Settings, base: type[S]) -> S:
    """Return a copy of `settings` as its base class `base`, with only that class's keys."""
    return base(**settings.model_dump(include=set(base.model_fields)))


def omit_if_empty(*keys: str) -> Any:
    """Return a serializer that leaves out these keys if they are empty, since an earlier release would refuse them."""

    def serialize(self: Settings, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value or key not in keys}

    return model_serializer(mode="wrap")(serialize)


def one_or_many(*types: type) -> BeforeValidator:
    """Return a validator that wraps a single value of one of these types in a list."""
    return BeforeValidator(lambda value: [value] if isinstance(value, types) else value)


comma_separated = BeforeValidator(
    lambda value: [part.strip() for part in value.split(",")] if isinstance(value, str) else value
)
"""A validator that splits a string such as `a, b` into a list."""


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", value.strip().lower()):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d\d)", value.strip()):
        return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    raise ValueError("give seconds, or a time such as 90m, 3.5h or 03:30:00")


Duration = Annotated[PositiveFloat, BeforeValidator(_parse_duration)]
"""A time in seconds, which a user may also write as 90m, 3.5h or 03:30:00."""
