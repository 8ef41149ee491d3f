"""The base of every settings class."""

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def one_or_many(*kinds: type) -> BeforeValidator:
    """For a list that may be given as its only item, if that is of one of these kinds."""
    return BeforeValidator(lambda value: [value] if isinstance(value, kinds) else value)


comma_separated = BeforeValidator(
    lambda value: [part.strip() for part in value.split(",")] if isinstance(value, str) else value
)
