"""Export a checkpoint of any layout as a Hugging Face folder, in one process."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from megalign.bridge.export import write_adapter, write_model
from megalign.bridge.model_spec import ModelSpec
from megalign.bridge.quantize_settings import CALIBRATION_ROWS, InputRanges, QuantizationFormat
from megalign.bridge.settings import Parallel
from megalign.config.loading import load_stored, parse_stored
from megalign.config.run import RunConfig
from megalign.data.settings import Data
from megalign.errors import UserError, as_user_error
from megalign.hf.architecture import is_routing_bias
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.config import wrapper_prefixes
from megalign.hf.families import is_vision
from megalign.hf.unused_tensors import carry_unused, expects_unused, find_unused
from megalign.platform import ranks
from megalign.platform.device import dtype_of
from megalign.platform.disk import is_occupied
from megalign.training.checkpointing.index import DESCRIPTION, Checkpoint, find_checkpoint
from megalign.training.export.quantized import SERVER_NOTES, QuantizationRows, check_quantizable, write_quantized
from megalign.training.export.source_format import in_format_of
from megalign.training.run_folder import is_run_config


def export(source: str, folder: Path, adapter: bool = False, model: str | None = None) -> Checkpoint:
    """Export a checkpoint, or a run's newest one. `model` is where the starting model is, if it has moved."""
    _check_can_export(folder)
    saved = find_checkpoint(source)
    run = parse_stored(saved.index.settings)
    if adapter and not run.lora.rank:
        raise UserError(f"adapters are for LoRA, and {saved.path} holds all of a model's weights: leave out --adapter")
    if damage := saved.damage():
        raise UserError(damage)
    is_given, model, files = bool(model), model or saved.index.base or run.model, _description(saved)
    hf_model = HfCheckpoint.open(saved.path / DESCRIPTION, scalar_head=True).with_stored_head()
    base = None
    if not adapter and (run.lora.rank or is_given or expects_unused(files)):
        try:
            base = _open_base_model(model, saved, hf_model)
        except UserError as error:
            if run.lora.rank:
                advice = "--model says where it is, and --adapter exports without it"
                raise UserError(f"{error}. Merging LoRA needs the model that it started from: {advice}") from None
            if is_given:
                raise
    precision = "fp32" if run.precision == "fp32" else "bf16"
    lora = run.lora.model_copy(update={"full": tuple(saved.index.full or run.lora.full)})
    spec = ModelSpec(hf_model, Parallel(dp=1), precision, lora=lora, kernels=run.kernels.unfused(), vision=run.vision)

    from megalign.engine.state.training_state import stored_weights

    weights = stored_weights(spec, saved.path)
    with as_user_error(f"export to {folder}"):
        if spec.adapters and adapter:
            with_files = run.data.chat_template or hf_model.reward_head
            adapters = spec.adapters
            if hf_model.scalar_head and not hf_model.keeps_vision:
                # The checkpoint describes only the language model, while the adapter goes on the starting model.
                with suppress(UserError):
                    stored = HfCheckpoint.open(model, scalar_head=True).stored_config
                    adapters = replace(adapters, prefixes=wrapper_prefixes(stored))
            write_adapter(folder.resolve(), model, adapters, weights, files if with_files else None)
            return saved
        if spec.adapters and base:
            trained = dict(weights)
            weights = spec.adapters.merge(_overlaid(base, trained, precision), trained)
        write_model(folder.resolve(), *carry_unused(weights, files, find_unused(base) if base else None, base))
    return saved


def export_quantized(
    source: str, folder: Path, format: QuantizationFormat, model: str | None, data: str | None, count: int | None
) -> str:
    """Export a quantised model, and return a summary.

    `source` is a checkpoint, a run (even a finished one that kept no checkpoint) or a model's folder.
    """
    _check_can_export(folder)
    origin, files, run = _find_model(source)
    hf_model = HfCheckpoint.open(files, scalar_head=True).with_stored_head()
    check_quantizable(hf_model, format)
    rows = _read_rows(hf_model, run, data, count)
    with _unquantized(source, origin == files, files, folder, model) as unquantized:
        before, after = write_quantized(unquantized, folder.resolve(), format, rows)
    ranges = (
        "the ranges that it was trained with" if InputRanges.from_folder(hf_model.folder, format) else "calibration"
    )
    return (
        f"loss on {len(rows.measured)} {rows.source}: {before:.4f} before, {after:.4f} in {format}\n"
        f"exported {origin} to {folder}, after {ranges}{SERVER_NOTES.get(format, '')}"
    )


def export_in_source_format(source: str, folder: Path, model: str | None) -> str:
    """Export a model in the quantised format of the model that it started from, and return a summary."""
    _check_can_export(folder)
    origin, files, run = _find_model(source)
    if not (name := model or (run and run.model)):
        raise UserError(f"--quantize source needs the model that {source} started from: add --model")
    original = HfCheckpoint.open(name)
    if not original.quantization:
        raise UserError(f"--quantize source is for a model that was published quantised, and {name} was not")
    original = original.with_weights()
    with _unquantized(source, origin == files, files, folder, model) as unquantized:
        write_model(folder.resolve(), *in_format_of(original, unquantized.with_weights()))
    return f"exported {origin} to {folder}, quantised as {name} is"


def _find_model(source: str) -> tuple[Path, Path, RunConfig | None]:
    """Return the checkpoint or model folder that `source` stands for, the folder with its config, and its run."""
    path = Path(source).expanduser()
    if hf_folder := next((each for each in (path, path / "model") if (each / "config.json").is_file()), None):
        config = hf_folder.parent / "config.yaml"
        return (
            hf_folder,
            hf_folder,
            load_stored(config) if hf_folder.name == "model" and is_run_config(config) else None,
        )
    saved = find_checkpoint(source)
    return saved.path, saved.path / DESCRIPTION, parse_stored(saved.index.settings)


@contextmanager
def _unquantized(
    source: str, is_exported: bool, files: Path, folder: Path, model: str | None
) -> Iterator[HfCheckpoint]:
    """Yield the model in the folder `files` if it `is_exported`, or else a temporary export beside `folder`."""
    with as_user_error(f"export to {folder}"):
        folder.resolve().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.resolve().parent) as scratch:
            if not is_exported:
                files = Path(scratch, "model")
                export(source, files, model=model)
            yield HfCheckpoint.open(files, scalar_head=True).with_stored_head()


def _read_rows(model: HfCheckpoint, run: RunConfig | None, data: str | None, count: int | None) -> QuantizationRows:
    """Read the rows for calibration and measurement, from `data` or else from the run's own data.

    A stored run may come from a stranger, so its method is not run, and its cache folder is not used.
    """
    count = count or (run.quantize.rows if run else CALIBRATION_ROWS)
    if data:
        kept = run.data.model_dump(include={"max_length", "overlong", "template_kwargs"}) if run else {}
        return QuantizationRows.read(model, Data(train=data, **kept), seed=0, prompts=False, count=count)
    if not run or not (run.data.train or run.data.prompts):
        raise UserError("--quantize needs rows to calibrate on: add --data FILE")
    try:
        run_data = run.data.model_copy(update={"cache": None})
        return QuantizationRows.read(model, run_data, run.seed, "rollout" in run.model_fields_set, count)
    except UserError as error:
        raise UserError(f"{error}. That is the run's data; --data FILE gives other rows") from None


def _check_can_export(folder: Path) -> None:
    if ranks.world_size() > 1:
        raise UserError("export runs in one process: start it without a launcher")
    if is_occupied(folder):
        raise UserError(f"cannot export to {folder}: it exists and is not empty")


def _open_base_model(name: str, saved: Checkpoint, hf_model: HfCheckpoint) -> HfCheckpoint:
    """Open the model that the run started from, and check that it still has the same weights."""
    base = HfCheckpoint.open(name, scalar_head=hf_model.scalar_head)
    base = replace(base, reward_head=hf_model.reward_head, keeps_vision=hf_model.keeps_vision).with_weights()
    if base.fingerprint() != saved.index.fingerprints["model"]:
        raise UserError(f"model {name} does not have the weights that {saved.path} started from")
    return base


def _overlaid(base: HfCheckpoint, trained: dict[str, Tensor], precision: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the base model's weights, replacing those that were trained in full."""
    for name in base.architecture.shapes:
        tensor = trained[name] if name in trained else base.tensor(name)
        yield name, tensor.float() if is_routing_bias(name) else tensor.to(dtype_of(precision))
    yield from ((name, tensor) for name, tensor in trained.items() if is_vision(name))


def _description(saved: Checkpoint) -> dict[str, bytes]:
    """Return the checkpoint's config and tokenizer files, by name."""
    prefix = f"{DESCRIPTION}/"
    names = [name for name in saved.index.files if name.startswith(prefix)]
    return {name.removeprefix(prefix).lstrip("/"): (saved.path / name).read_bytes() for name in names}
