"""Read a run's settings from a method's name or a YAML file, and from `key=value` arguments."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from megalign.errors import UserError, nearest
from megalign.recipes import RECIPES
from megalign.settings import Settings
from megalign.training.settings import Run

MAX_FILE_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    """Refuses a key written twice, of which PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_run(source: str, overrides: Sequence[str] = (), needs_data: bool = True) -> Run:
    given: dict[str, Any] = {"method": source} if source in RECIPES else _read_file(source)
    # A run folder's config.yaml is a recipe file too.
    given.pop("versions", None)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not of the form key=value")
        _set(given, key, _parse_value(key, text))
    if not needs_data and isinstance(data := given.setdefault("data", {}), dict):
        data.setdefault("train", "none")
    return parse_run(given)


def parse_run(settings: dict[str, Any]) -> Run:
    given = copy.deepcopy(settings)
    method = given.get("method")
    if not isinstance(method, str) or method not in RECIPES:
        raise UserError(f"method must be one of {', '.join(RECIPES)}, not {method!r}")
    recipe = RECIPES[method]
    sections = {name: field.annotation for name, field in Run.model_fields.items() if name != "recipe"}
    _check_keys(given, sections | {method: recipe.section})
    if given.get("reference") and not recipe.uses_reference:
        raise UserError(f"reference: {method} has no reference model")
    section = _validate(recipe.section, given.pop(method, None) or {}, f"{method}.")
    given = {key: value for key, value in given.items() if value is not None}
    if isinstance(optim := given.setdefault("optim", {}), dict):
        optim.setdefault("lr", recipe.lr)
    run = _validate(Run, {"data": {}} | given | {"recipe": section}, "")
    if run.optim.min_lr > run.optim.lr:
        raise UserError(f"optim.min_lr={run.optim.min_lr} is above optim.lr={run.optim.lr}")
    if run.checkpoint.best and not (run.data.eval and run.checkpoint.best.startswith("eval/")):
        raise UserError(f"checkpoint.best={run.checkpoint.best}: it names a metric of data.eval, such as eval/loss")
    return run


def dump_run(run: Run) -> dict[str, Any]:
    """The settings as `parse_run` reads them."""
    settings = run.model_dump(mode="json")
    section = settings.pop("recipe")
    return settings | ({run.method: section} if section else {})


def _read_file(source: str) -> dict[str, Any]:
    path = Path(source).expanduser()
    if not path.exists() and path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{source!r} is neither a method ({', '.join(RECIPES)}) nor a YAML file")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {source}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{source} is over {MAX_FILE_BYTES:,} bytes: it is not a file of settings")
    document = _parse_yaml(content, source)
    if not isinstance(document, dict):
        raise UserError(f"{source} must hold settings, such as `method: sft`")
    given: dict[str, Any] = {}
    for key, value in document.items():
        _set(given, str(key), value)
    return given


def _parse_yaml(content: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not YAML: {' '.join(str(error).split())}") from error


def _parse_value(key: str, text: str) -> Any:
    """Text is left for its setting's type to read, so that `output=007` stays a name."""
    if text == "null" or text.startswith(("[", "{")) or key.startswith("data.template_kwargs."):
        return _parse_yaml(text, key)
    return text


def _set(given: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping adds to the section that is there."""
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(given.get(section), dict):
            given[section] = {}
        given = given[section]
    both_sections = isinstance(value, dict) and isinstance(given.get(last), dict)
    given[last] = given[last] | value if both_sections else value


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Settings)


def _dotted(sections: dict[str, Any]) -> Iterator[str]:
    for name, kind in sections.items():
        yield from (f"{name}.{key}" for key in kind.model_fields) if _is_section(kind) else [name]


def _check_keys(given: dict[str, Any], sections: dict[str, Any]) -> None:
    known = list(_dotted(sections))
    for name, value in given.items():
        keys = [name]
        if isinstance(value, dict) and (name not in sections or _is_section(sections[name])):
            keys = [f"{name}.{key}" for key in value]
        for key in keys:
            if key not in known and key not in sections:
                same_name = [other for other in known if other.endswith(f".{key.rpartition('.')[2]}")]
                raise UserError(f"unknown key {key}; the nearest known one is {nearest(key, same_name or known)}")
        if _is_section(sections.get(name)) and not isinstance(value, dict | None):
            example = next((key for key in known if key.startswith(f"{name}.")), "none")
            raise UserError(f"{name} is a section, with keys such as {example}")


def _validate[S: Settings](kind: type[S], values: dict[str, Any], prefix: str) -> S:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = prefix + ".".join(map(str, problem["loc"][:2]))
        if problem["type"] == "missing" and len(problem["loc"]) <= 2:
            raise UserError(f"{key} is required: add {key}=... to the command") from error
        value = problem["input"]
        shown = f"{key}={value}" if isinstance(value, str | int | float) else key
        raise UserError(f"{shown}: {problem['msg'].removeprefix('Value error, ')}") from error
