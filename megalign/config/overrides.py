"""Apply `key=value` arguments, and the dotted keys of a YAML file, to a nested dict of settings."""

import re
from collections.abc import Sequence
from types import NoneType
from typing import Any

from megalign.config.keys import alternatives, fields_of, is_section, type_of_item
from megalign.config.run import RunConfig
from megalign.config.yaml_text import parse_yaml
from megalign.errors import UserError
from megalign.recipes import RECIPES


def apply_overrides(given: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Apply `key=value` overrides to `given` in place, and return it."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not of the form key=value")
        _set(given, key, _parse_value(key, text))
    return given


def _parse_value(key: str, text: str) -> Any:
    """Parse an override's value. Most text is left for its setting's type to read, so `output=007` stays a name."""
    if re.match(r"data\.template_kwargs\.|rewards\.(\d+\.)?kwargs\.", key):
        # A template's variable or a reward's keyword has no declared type. YAML reads a word or a quoted text, but
        # would mangle a sentence.
        return parse_yaml(text, key) if re.fullmatch(r"""["'\[{].*|[\w.+-]*\w|~?""", text, re.DOTALL) else text
    if text != "null" and not text.startswith(("[", "{")):
        return text
    kinds = set(alternatives(_type_of(key))) - {NoneType}
    # A name may begin with a bracket too, as `[old] runs/a` does.
    if text != "null" and str in kinds and (kinds == {str} or not text.rstrip().endswith(("]", "}"))):
        return text
    value = parse_yaml(text, key)
    if not _names_a_section(key):
        return value
    nested: dict[str, Any] = {}
    set_nested(nested, key, value)
    return _get(nested, key)


def _type_of(key: str) -> Any:
    """Return the type of a dotted key, or `Any` if it is not known. A user's method file is not run for this."""
    name, *rest = key.split(".")
    annotation = RECIPES[name].section if name in RECIPES else fields_of(RunConfig).get(name, Any)
    for name in rest:
        annotation = type_of_item(annotation, name)
    return annotation


def _names_a_section(key: str) -> bool:
    """Return whether a dotted key is a section. An unknown key at the top may be the section of a user's method."""
    annotation = _type_of(key)
    return is_section(annotation) or (annotation is Any and "." not in key)


def set_nested(given: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key to a value from YAML, whose sections may have dotted keys too.

    The keys of other mappings, such as the names of evaluation sets, keep their dots.
    """
    if isinstance(value, dict) and value and _names_a_section(key):
        for name, each in value.items():
            set_nested(given, f"{key}.{name}", each)
    elif value is not None or not (isinstance(earlier := _get(given, key), dict) or _lacks_source(earlier)):
        # An empty `optim:` leaves an earlier `optim.lr` alone.
        _set(given, key, value)


def _get(given: Any, key: str) -> Any:
    """Return the value of a dotted key, or None if it is not set."""
    for name in key.split("."):
        given = given.get(name) if isinstance(given, dict) else None
    return given


def _set(given: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping is merged into the section that is already there."""
    *sections, last = key.split(".")
    if sections[:1] == ["rewards"]:
        given, (*sections, last) = _select_reward(given, key)
    elif key == "rewards" and value and _lacks_source(given.get(key)):
        reward, *others = value if isinstance(value, list) else [value]
        if others:
            name = next(iter(given[key][0]))
            raise UserError(f"rewards.{name}: give it after the rewards, and say of which, as in rewards.0.{name}")
        value = [given[key][0] | (reward if isinstance(reward, dict) else {"source": reward})]
    for section in sections:
        if not isinstance(given.get(section), dict):
            given[section] = {}
        given = given[section]
    if isinstance(value, dict) and isinstance(given.get(last), dict):
        _merge(given[last], value, deep=not key.startswith("data"))
    else:
        given[last] = value


def _lacks_source(rewards: Any) -> bool:
    """Return whether keys such as `rewards.weight` have made a single reward that has no source yet."""
    return (
        isinstance(rewards, list) and len(rewards) == 1 and isinstance(rewards[0], dict) and "source" not in rewards[0]
    )


def _merge(section: dict[str, Any], more: dict[str, Any], deep: bool) -> None:
    for key, value in more.items():
        if deep and isinstance(value, dict) and isinstance(section.get(key), dict):
            _merge(section[key], value, deep)
        else:
            section[key] = value


def _select_reward(given: dict[str, Any], key: str) -> tuple[dict[str, Any], list[str]]:
    """Return the reward that `rewards.KEY` or `rewards.N.KEY` refers to, and the rest of the key."""
    rewards = given.get("rewards") or {}
    rest = key.split(".")[1:]
    rewards = [
        each if isinstance(each, dict) else {"source": each}
        for each in (rewards if isinstance(rewards, list) else [rewards])
    ]
    if rest[0].isdecimal() and len(rest) > 1:
        index: int | None = int(rest.pop(0))
    else:
        index = 0 if len(rewards) == 1 else None
    if index is None or index >= len(rewards):
        raise UserError(f"{key}: say which of the {len(rewards)} rewards, from 0, as in rewards.0.{rest[-1]}")
    given["rewards"] = rewards
    return rewards[index], rest
