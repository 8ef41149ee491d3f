"""Read the settings of `megalign eval`. A file of training settings can be used unchanged."""

from collections.abc import Sequence
from pathlib import Path

from megalign.bridge.settings import Lora
from megalign.config.conflicts import check_online
from megalign.config.limits import check_limits
from megalign.config.loading import dump_run, parse_run, read_user_settings
from megalign.config.overrides import apply_overrides
from megalign.config.run import EvalRunConfig
from megalign.errors import UserError
from megalign.platform.disk import unused_path
from megalign.recipes.online import OnlineRecipe
from megalign.rollout.settings import SamplingOverrides


def load_eval_run(source: str, overrides: Sequence[str] = ()) -> EvalRunConfig:
    """Return the settings of an evaluation. Conflicts that matter only to training are not looked for."""
    given = read_user_settings(source, [])
    keys = {override.partition("=")[0] for override in overrides}
    data = given["data"] if isinstance(given.get("data"), dict) else {}
    is_training_output = "output" not in keys and bool(data.get("train") or data.get("prompts") or "train" in given)
    apply_overrides(given, [each for override in overrides for each in _for_evaluation(override)])
    if isinstance(rollout := given.get("rollout"), dict) and isinstance(rollout.get("eval") or {}, dict):
        # Training refuses a temperature of 0, which an evaluation takes.
        if "temperature" in rollout and (rollout.get("eval") or {}).get("temperature") is None:
            rollout["eval"] = (rollout.get("eval") or {}) | {"temperature": rollout["temperature"]}
        rollout.pop("temperature", None)
    run = parse_run(given)
    check_limits(dump_run(run))
    if not run.data.eval:
        raise UserError("data.eval is required: add data.eval=FILE to the command")
    if isinstance(run.data.eval, float) and not (run.data.train or run.data.prompts):
        raise UserError(f"data.eval={run.data.eval} is a fraction of data.train, which is not set")
    if not run.output:
        raise UserError("output is required: add output=FOLDER to the command")
    # A model to evaluate has its adapters merged, and new ones would add nothing.
    changes: dict[str, object] = {"lora": Lora()}
    if is_training_output:
        changes["output"] = str(unused_path(Path(run.output).expanduser() / "eval"))
    if issubclass(recipe := run.recipe_class, OnlineRecipe):
        check_online(run, recipe.uses_rewards())
        changes["rollout"] = run.rollout.model_copy(update={"max_staleness": 0})
    return EvalRunConfig.model_construct(run.model_fields_set, **dict(run.for_inference()) | changes)


def _for_evaluation(override: str) -> list[str]:
    """Make a sampling key on the command line, such as `rollout.samples`, override a file's `rollout.eval` too."""
    section, _, key = override.partition("=")[0].partition(".")
    if section == "rollout" and key in SamplingOverrides.model_fields:
        return [override, override.replace("rollout.", "rollout.eval.", 1)]
    return [override]
