"""Build the `srun` arguments that run a command in a container, through Pyxis or Apptainer."""

import os
from pathlib import Path

from huggingface_hub import constants

from megalign.cluster.allocation import Allocation
from megalign.cluster.inputs import data_sources, model_sources
from megalign.errors import UserError


def cache_variables() -> dict[str, str]:
    """Return the variables that point a container, whose home may differ, at the caches that the login node fills."""
    variables = {"HF_HOME": constants.HF_HOME, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    if datasets := os.environ.get("HF_DATASETS_CACHE"):
        variables["HF_DATASETS_CACHE"] = str(Path(datasets).expanduser().absolute())
    return variables


def container_arguments(allocation: Allocation, image: str | None) -> list[str]:
    """Return the arguments that go between `srun` and the command. Without an image there are none."""
    if image is None:
        return []
    slurm = allocation.run.slurm
    mounts = ",".join(_mounts(allocation))
    image = str(Path(image).expanduser()) if image.startswith("~") else image
    if slurm.container == "apptainer" or (slurm.container == "auto" and image.endswith(".sif")):
        gpus = ["--nv"] if slurm.gpus_per_node else []
        return ["apptainer", "exec", *gpus, "--bind", mounts, "--pwd", str(Path.cwd()), image]
    return [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={Path.cwd()}"]


def _mounts(allocation: Allocation) -> list[str]:
    """Return a mount, at the same path, for each folder that the run is known to use, followed by `slurm.mounts`."""
    caches = [Path(path) for path in cache_variables().values() if Path(path).is_dir()]
    folders = {Path.cwd(), allocation.output, *caches, *filter(None, map(_folder_to_mount, _sources(allocation)))}
    outermost = sorted(str(path) for path in folders if folders.isdisjoint(path.parents))
    if bad := [path for path in outermost if set(path) & set(",:\n")]:
        raise UserError(f"slurm.image: a container cannot mount {bad[0]!r}, which has a comma, a colon or a line break")
    user_mounts = [str(Path(mount).expanduser().absolute()) for mount in allocation.run.slurm.mounts]
    user_mounts = [mount if ":" in mount else f"{mount}:{mount}" for mount in user_mounts]
    return [*(f"{path}:{path}" for path in outermost), *user_mounts]


def _sources(allocation: Allocation) -> list[str]:
    """Return every setting that may be the path of a file or folder that the run uses."""
    run = allocation.run
    others = [run.method, run.checkpoint.start_from, run.rollout.folder, run.data.cache, run.data.chat_template]
    others += [run.rollout.user_code, *(reward.source for reward in run.rewards)]
    parts = (run.rollout, run.recipe, *run.rewards)
    others += [tool.removeprefix("weather:") for part in parts for tool in getattr(part, "tools", ())]
    return [*model_sources(allocation).values(), *data_sources(run), *filter(None, others)]


def _folder_to_mount(source: str) -> Path | None:
    """Return the nearest existing folder of a source, or None if it lies in the working directory or on the hub.

    With `--after`, the source itself may not exist yet.
    """
    if not source.startswith(("/", "~", "../")):
        return None
    path = Path(os.path.normpath(Path(source).expanduser().absolute()))
    folder = next(each for each in [path, *path.parents] if each.is_dir())
    return None if folder == folder.parent else folder
