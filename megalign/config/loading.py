"""Read a run's settings from a method's name or a YAML file, and from `key=value` arguments."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from megalign.config.conflicts import check_run
from megalign.config.keys import check_keys, fields_of, validate
from megalign.config.limits import check_limits
from megalign.config.overrides import apply_overrides, set_nested
from megalign.config.run import RunConfig
from megalign.config.yaml_text import MAX_FILE_BYTES, parse_yaml
from megalign.errors import UserError
from megalign.platform.user_code.user_file import is_file_spec
from megalign.recipes import RECIPES, find_recipe, section_name
from megalign.recipes.online import OnlineRecipe
from megalign.settings import Settings

ONLINE_KEYS = ("rollout", "rewards")


class _UncheckedSection(Settings):
    """The section of a user's method whose file has not been run."""

    model_config = ConfigDict(extra="allow")


def load_run(source: str, overrides: Sequence[str] = (), needs_data: bool = True) -> RunConfig:
    return checked_run(read_user_settings(source, overrides), needs_data)


def read_user_settings(source: str, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the settings that the user has given, unchecked and without defaults."""
    given: dict[str, Any] = {"method": source} if source in RECIPES or is_file_spec(source) else _read_file(source)
    return apply_overrides(given, overrides)


def checked_run(given: dict[str, Any], needs_data: bool = True) -> RunConfig:
    run = parse_run(copy.deepcopy(given))
    check_limits(dump_run(run))
    check_run(run, needs_data)
    return run


def load_stored(path: Path) -> RunConfig:
    return parse_stored(_read_file(str(path)))


def parse_stored(settings: dict[str, Any]) -> RunConfig:
    """Parse the settings that a run folder or a checkpoint has stored.

    They may come from an untrusted source, so a file that they name as the method is not run.
    """
    given, method = copy.deepcopy(settings), settings.get("method")
    if not (isinstance(method, str) and is_file_spec(method)):
        return parse_run(given)
    section = validate(_UncheckedSection, given.pop(section_name(method), None) or {}, "")
    return validate(RunConfig, given | {"recipe": section}, "")


def parse_run(given: dict[str, Any]) -> RunConfig:
    """Check each key of `given`, which is consumed, and fill in the defaults. Conflicts are not looked for."""
    recipe = find_recipe(given.get("method"))
    method = given["method"]
    section_key = section_name(method)
    if section_key in RunConfig.model_fields:
        raise UserError(f"{method}: its settings would be under {section_key}, which is taken; rename the class")
    sections = {name: annotation for name, annotation in fields_of(RunConfig).items() if name != "recipe"} | {
        section_key: recipe.section
    }
    check_keys({key: value for key, value in given.items() if key not in ONLINE_KEYS}, sections)
    section = validate(recipe.section, given.pop(section_key, None) or {}, f"{section_key}.")
    recipe = recipe.variant(section)
    if not issubclass(recipe, OnlineRecipe) and (key := next((key for key in ONLINE_KEYS if key in given), None)):
        unless = f" unless {recipe.online_setting}" if recipe.online_setting else ""
        raise UserError(f"{key}: {method} generates no answers{unless}")
    check_keys(given, sections)
    if given.get("reference") and not recipe.requirements(section).reference:
        qualifier = " with this loss" if hasattr(section, "loss") else ""
        raise UserError(f"reference: {method} has no reference model{qualifier}")
    given = {key: value for key, value in given.items() if value is not None}
    given.setdefault("optim", {}).setdefault("lr", recipe.lr)
    if issubclass(recipe, OnlineRecipe):
        given.setdefault("rollout", {}).setdefault("samples", recipe.samples)
    return validate(RunConfig, {"data": {}} | given | {"recipe": section}, "")


def dump_run(run: RunConfig) -> dict[str, Any]:
    """Return the settings in the form of a YAML file, with the method's section under the method's name."""
    settings = run.model_dump(mode="json", exclude=set() if "rollout" in run.model_fields_set else set(ONLINE_KEYS))
    section = settings.pop("recipe")
    return settings | ({section_name(run.method): section} if section else {})


def _read_file(source: str) -> dict[str, Any]:
    path = Path(source).expanduser()
    if not path.exists() and path.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"{source!r} is neither a method ({', '.join(RECIPES)}) nor a YAML file")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        hint = "; `megalign recipes` copies the built-in ones here" if path.parts[:1] == ("recipes",) else ""
        raise UserError(f"cannot read {source}: {error.strerror}{hint}") from error
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{source} is over {MAX_FILE_BYTES:,} bytes: it is not a file of settings")
    document = parse_yaml(content, source)
    if not isinstance(document, dict):
        raise UserError(f"{source} must hold settings, such as `method: sft`")
    given: dict[str, Any] = {}
    for key, value in document.items():
        set_nested(given, str(key), value)
    # A run folder's config.yaml is a recipe file too.
    given.pop("versions", None)
    return given
