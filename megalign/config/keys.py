"""Check given settings against their classes, and name the key that is wrong."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from megalign.config.yaml_text import PlainScalar
from megalign.errors import UserError, closest_match
from megalign.recipes import RECIPES
from megalign.rewards.settings import RewardSource
from megalign.rpc.settings import is_url
from megalign.settings import Settings

OTHER_NAMES = {
    **{"learning_rate": "lr", "max_grad_norm": "clip", "output_dir": "output", "num_generations": "rollout.samples"},
    **{"max_completion_length": "rollout.max_new_tokens", "max_response_length": "rollout.max_new_tokens"},
    **{"n": "rollout.samples", "train_files": "data.train", "val_files": "data.eval"},
    **{"max_prompt_length": "data.max_length", "train_batch_size": "train.batch_size"},
}
"""Our names for the commonest keys of TRL and verl, which spelling alone would not find."""


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def fields_of(annotation: Any) -> dict[str, Any]:
    """Return the type of each field of a settings class, by name."""
    return {name: field.annotation for name, field in annotation.model_fields.items()}


def alternatives(annotation: Any) -> list[Any]:
    """Return the types that an annotation allows, without their constraints. A `Literal` gives its values' types."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return alternatives(annotation.__value__)
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin is Literal:
        return list(map(type, arguments))
    if origin in (Union, UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    return [annotation]


def type_of_item(annotation: Any, name: object) -> Any:
    """Return the type of the item `name` of a section, a mapping or a list, or `Any` if none is declared."""
    for kind in alternatives(annotation):
        arguments = get_args(kind)
        if isinstance(kind, type) and issubclass(kind, BaseModel) and not isinstance(name, int):
            return fields_of(kind).get(str(name), Any)
        if len(arguments) == 2 and get_origin(kind) is not tuple and not isinstance(name, int):
            return arguments[1]
        if get_origin(kind) is tuple and ... not in arguments and isinstance(name, int):
            return arguments[name] if name < len(arguments) else Any
        if len(arguments) == 1 or ... in arguments:
            # A list of one may be written as its item, as `rewards: {source: math}` is.
            if isinstance(name, int):
                return arguments[0]
            if (inner := type_of_item(arguments[0], name)) is not Any:
                return inner
    return Any


def _read_by_type(value: Any, annotation: Any) -> Any:
    """Replace each `PlainScalar` with its text where `annotation` asks for text, and otherwise with its YAML value.

    A section that was left empty is dropped, so that it gets its defaults.
    """
    if isinstance(value, list):
        return [_read_by_type(each, type_of_item(annotation, index)) for index, each in enumerate(value)]
    if isinstance(value, dict):
        mappings = [get_args(kind) for kind in alternatives(annotation) if get_origin(kind) is dict]
        key_type = mappings[0][0] if mappings else Any
        return {
            _read_by_type(name, key_type): _read_by_type(each, type_of_item(annotation, name))
            for name, each in value.items()
            if each is not None or not is_section(type_of_item(annotation, name))
        }
    if not isinstance(value, PlainScalar):
        return value
    kinds = alternatives(annotation)
    if (item_type := type_of_item(annotation, 0)) is not Any:
        kinds += alternatives(item_type)
    parsed = value.parsed()
    takes_value = type(parsed) in kinds or (type(parsed) is int and float in kinds)
    # A section that is given as one word, such as a reward, is short for its name or path.
    takes_text = any(isinstance(kind, type) and issubclass(kind, str | PurePath | Settings) for kind in kinds)
    return str(value) if takes_text and not takes_value else parsed


def dotted(sections: dict[str, Any]) -> Iterator[str]:
    """Yield the dotted name of every key in these sections, such as `optim.lr`."""
    for name, annotation in sections.items():
        if is_section(annotation):
            yield from (f"{name}.{key}" for key in dotted(fields_of(annotation)))
        else:
            yield name


def check_keys(given: dict[str, Any], sections: dict[str, Any], prefix: str = "", known: Sequence[str] = ()) -> None:
    """Refuse an unknown key and suggest the nearest `known` one. `prefix` is the dotted path of `given`."""
    known = known or list(dotted(sections))
    for name, value in given.items():
        key, annotation = f"{prefix}{name}", sections.get(name)
        if name not in sections and isinstance(value, dict) and value:
            check_keys(value, {}, f"{key}.", known)
        elif name not in sections:
            raise UserError(f"unknown key {key}; {_advice(key, known)}")
        elif is_section(annotation) and isinstance(value, dict):
            check_keys(value, fields_of(annotation), f"{key}.", known)
        elif is_section(annotation) and value is not None:
            example = next((each for each in known if each.startswith(f"{key}.")), "none")
            raise UserError(f"{key} is a section, with keys such as {example}")
        elif key == "rewards":
            for reward in value if isinstance(value, list) else [value]:
                check_keys(
                    reward if isinstance(reward, dict) else {},
                    fields_of(RewardSource),
                    "rewards.",
                    list(dotted({key: RewardSource})),
                )


def _advice(key: str, known: Sequence[str]) -> str:
    section, name = key.partition(".")[0], key.rpartition(".")[2]
    if key.startswith("+"):
        return "leave out the +, which only Hydra needs"
    if "." in key and section in RECIPES and not any(other.startswith(f"{section}.") for other in known):
        return f"the section {section} is only for the method {section}"
    same_name = [other for other in known if f".{other}".endswith(f".{OTHER_NAMES.get(name, name)}")]
    return f"the nearest known one is {closest_match(key, same_name or known)}"


def _key_at(annotation: Any, location: Sequence[str | int]) -> list[str]:
    """Return the part of a pydantic error's location that is a key, without any index or union member after it."""
    if not location or not is_section(annotation):
        return []
    if location[0] == "rewards":
        return ["rewards", *_key_at(RewardSource, location[2:])]
    if location[0] == "sets":
        return list(map(str, location))
    return [str(location[0]), *_key_at(fields_of(annotation).get(str(location[0])), location[1:])]


def validate[S: Settings](settings_class: type[S], values: dict[str, Any], prefix: str) -> S:
    """Build a settings class from `values`, or raise a `UserError` that names the wrong key after `prefix`."""
    try:
        return settings_class.model_validate(_read_by_type(values, settings_class))
    except ValidationError as error:
        problem = error.errors()[0]
        key = (prefix + ".".join(_key_at(settings_class, problem["loc"]))).rstrip(".")
        if problem["type"] == "missing" and isinstance(problem["loc"][-1], str):
            raise UserError(f"{key} is required: add {key}=... to the command") from error
        value = problem["input"]
        # A URL may hold a password.
        shown = f"{key}={value}" if isinstance(value, str | int | float) and not is_url(value) else key
        reason = "write a date as YYYY-MM-DD" if problem["type"].startswith("date_") else problem["msg"]
        if problem["type"].startswith("greater_than") and str(value) in ("0", "-1"):
            # verl turns many features off with one of these values.
            reason += "; leave the key out for its default"
        raise UserError(f"{shown}: {reason.removeprefix('Value error, ')}") from error
