"""From a checkpoint of any layout to a Hugging Face folder, in one process."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from megalign.bridge.architecture import is_choice_bias
from megalign.bridge.blueprint import Blueprint
from megalign.bridge.checkpoint import Checkpoint
from megalign.bridge.export import write_adapter, write_model
from megalign.bridge.settings import Kernels, Parallel
from megalign.errors import UserError
from megalign.platform import ranks
from megalign.platform.device import dtype_of
from megalign.platform.disk import is_occupied
from megalign.training.config import parse_stored
from megalign.training.saved import DESCRIPTION, Saved, find


def export(source: str, folder: Path, adapter: bool = False, model: str | None = None) -> Saved:
    """`model` is where LoRA's frozen weights are now, if they have moved."""
    if ranks.world_size() > 1:
        raise UserError("export runs in one process: start it without a launcher")
    if is_occupied(folder):
        raise UserError(f"cannot export to {folder}: it exists and is not empty")
    saved = find(source)
    run = parse_stored(saved.index.settings)
    if not run.lora.rank and (adapter or model):
        raise UserError(f"--adapter and --model are for LoRA, and {saved.path} holds all of a model's weights")
    if damage := saved.damage():
        raise UserError(damage)
    model = model or saved.index.base or run.model
    described = Checkpoint.open(saved.path / DESCRIPTION, scalar=True).as_stored()
    base = _frozen(model, saved, described) if run.lora.rank and not adapter else None
    precision, plain = "fp32" if run.precision == "fp32" else "bf16", Kernels(transformer_engine=False, apex=False)
    lora = run.lora.model_copy(update={"full": tuple(saved.index.full or run.lora.full)})
    blueprint = Blueprint(described, Parallel(dp=1), precision, False, lora, plain)

    from megalign.engine.state import stored_weights

    weights = stored_weights(blueprint, saved.path)
    try:
        if blueprint.adapters and adapter:
            files = _description(saved) if run.data.chat_template or described.scoring else None
            write_adapter(folder.resolve(), model, blueprint.adapters, weights, files)
            return saved
        if blueprint.adapters and base:
            trained = dict(weights)
            weights = blueprint.adapters.merge(_overlaid(base, trained, precision), trained)
        write_model(folder.resolve(), weights, _description(saved))
    except OSError as error:
        raise UserError(f"cannot export to {folder}: {error.strerror or error}") from error
    return saved


def _frozen(name: str, saved: Saved, described: Checkpoint) -> Checkpoint:
    try:
        base = replace(Checkpoint.open(name, scalar=described.scalar), scoring=described.scoring).with_weights()
    except UserError as error:
        raise UserError(
            f"{error}. Merging LoRA needs the model that it started from: --model says where it is"
        ) from None
    if base.fingerprint() != saved.index.fingerprints["model"]:
        raise UserError(f"model {name} does not have the weights that {saved.path} started from")
    return base


def _overlaid(base: Checkpoint, trained: dict[str, Tensor], precision: str) -> Iterator[tuple[str, Tensor]]:
    for name in base.architecture.shapes:
        tensor = trained[name] if name in trained else base.tensor(name)
        yield name, tensor.float() if is_choice_bias(name) else tensor.to(dtype_of(precision))


def _description(saved: Saved) -> dict[str, bytes]:
    prefix = f"{DESCRIPTION}/"
    names = [name for name in saved.index.files if name.startswith(prefix)]
    return {name.removeprefix(prefix).lstrip("/"): (saved.path / name).read_bytes() for name in names}
