"""Parse the YAML of settings without losing how a value was typed."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml

from megalign.errors import UserError

MAX_FILE_BYTES = 2**20
EXPONENT_NOTATION = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+\Z")
"""A number such as `1e-3`, which YAML 1.1 takes for text because it has no dot."""


class PlainScalar(str):
    """Unquoted text that YAML takes for a number or a boolean, such as `1.10` or `no`.

    Which of the two it is depends on its setting's type, so that is decided when the settings are validated.
    """

    def parsed(self) -> Any:
        """Return the number or the boolean, or the text itself if Python cannot convert it."""
        try:
            return float(self) if EXPONENT_NOTATION.match(self) else yaml.safe_load(str(self))
        except (yaml.YAMLError, ValueError):
            return str(self)


def _represent_plain_scalar(dumper: yaml.SafeDumper, scalar: PlainScalar) -> yaml.ScalarNode:
    """Write the scalar as it was typed, without quotes. `submit` puts the user's settings in its script."""
    return dumper.represent_scalar(dumper.resolve(yaml.ScalarNode, str(scalar), (True, False)), str(scalar))


yaml.SafeDumper.add_representer(PlainScalar, _represent_plain_scalar)


class _SettingsLoader(yaml.SafeLoader):
    """A YAML loader that keeps each scalar's text, and refuses a duplicate key instead of keeping its last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def construct_plain_scalar(self, node: yaml.ScalarNode) -> str:
        """Keep `060` and `4:00:00` as ordinary text, which YAML 1.1 would read in base 8 and in base 60.

        A numeric setting then reads `060` as sixty.
        """
        text = self.construct_text(node)
        digits = text.lstrip("+-").replace("_", "")
        is_octal = digits.isdecimal() and digits.startswith("0") and len(digits) > 1
        return text if is_octal or ":" in text else PlainScalar(text)


_SettingsLoader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_NOTATION, list("-+0123456789"))
for _tag in ("int", "float", "bool"):
    _SettingsLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _SettingsLoader.construct_plain_scalar)
for _tag in ("timestamp", "value"):
    _SettingsLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _SettingsLoader.construct_text)


def parse_yaml(content: bytes | str, origin: str) -> Any:
    """Return the value of a YAML document, or raise a `UserError` that names `origin` and the line."""
    try:
        return _expand_aliases(yaml.load(content, _SettingsLoader), count())
    except yaml.MarkedYAMLError as error:
        _refuse_no_break_space(content, origin)
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not YAML: {' '.join(str(error).split())}") from error


def _refuse_no_break_space(content: bytes | str, origin: str) -> None:
    """Name a no-break space after a key, as web pages have. YAML takes it for text, and then fails on a later line."""
    text = content.decode(errors="replace") if isinstance(content, bytes) else content
    for number, line in enumerate(text.splitlines(), 1):
        if re.match(r"[\s-]*[\w.]+:\xa0", line):
            raise UserError(f"{origin}, line {number}: a no-break space follows the colon; type an ordinary space")


def _expand_aliases(value: Any, counter: Iterator[int]) -> Any:
    """Replace each YAML alias with a copy, so that setting a key in one place leaves the others alone."""
    if next(counter) > MAX_FILE_BYTES:
        raise ValueError(f"its aliases make over {MAX_FILE_BYTES:,} values")
    if isinstance(value, dict):
        return {key: _expand_aliases(each, counter) for key, each in value.items()}
    return [_expand_aliases(each, counter) for each in value] if isinstance(value, list) else value
