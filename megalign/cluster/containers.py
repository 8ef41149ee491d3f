"""The words between `srun` and a command that put it in a container."""

import os
from pathlib import Path

from huggingface_hub import constants

from megalign.cluster.allocation import Allocation
from megalign.cluster.inputs import data_of, models_of
from megalign.errors import UserError


def cache_variables() -> dict[str, str]:
    """A container may have another home, and has to find what the login node has fetched."""
    variables = {"HF_HOME": constants.HF_HOME, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    if datasets := os.environ.get("HF_DATASETS_CACHE"):
        variables["HF_DATASETS_CACHE"] = str(Path(datasets).expanduser().absolute())
    return variables


def container_words(allocation: Allocation, image: str | None) -> list[str]:
    if image is None:
        return []
    slurm, mounts = allocation.run.slurm, ",".join(_mounts(allocation))
    image = str(Path(image).expanduser()) if image.startswith("~") else image
    if slurm.container == "apptainer" or (slurm.container == "auto" and image.endswith(".sif")):
        gpus = ["--nv"] * bool(slurm.gpus_per_node)
        return ["apptainer", "exec", *gpus, "--bind", mounts, "--pwd", str(Path.cwd()), image]
    return [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={Path.cwd()}"]


def _mounts(allocation: Allocation) -> list[str]:
    """Each folder that the run is known to use, at its own path, and then the user's."""
    caches = [Path(path) for path in cache_variables().values() if Path(path).is_dir()]
    folders = {Path.cwd(), allocation.output, *caches, *filter(None, map(_folder_of, _sources(allocation)))}
    outermost = sorted(str(path) for path in folders if folders.isdisjoint(path.parents))
    if bad := [path for path in outermost if set(path) & set(",:\n")]:
        raise UserError(f"slurm.image: a container cannot mount {bad[0]!r}, which has a comma, a colon or a line break")
    own = [str(Path(mount).expanduser().absolute()) for mount in allocation.run.slurm.mounts]
    own = [mount if ":" in mount else f"{mount}:{mount}" for mount in own]
    return [*(f"{path}:{path}" for path in outermost), *own]


def _sources(allocation: Allocation) -> list[str]:
    run = allocation.run
    others = [run.method, run.checkpoint.start_from, run.rollout.folder, run.data.cache, run.data.chat_template]
    others += [reward.source for reward in run.rewards]
    parts = (run.rollout, run.recipe, *run.rewards)
    others += [tool.removeprefix("weather:") for part in parts for tool in getattr(part, "tools", ())]
    return [*models_of(allocation).values(), *data_of(run), *filter(None, others)]


def _folder_of(source: str) -> Path | None:
    """None for what lies in the working directory, or on the hub. With `--after`, a folder may be yet to come."""
    if not source.startswith(("/", "~", "../")):
        return None
    path = Path(os.path.normpath(Path(source).expanduser().absolute()))
    folder = next(each for each in [path, *path.parents] if each.is_dir())
    return None if folder == folder.parent else folder
