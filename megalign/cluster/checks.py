"""Check a job on the login node, before it waits in the queue, and fill the caches that it will read."""

from dataclasses import replace
from pathlib import Path

from megalign.bridge.layout import check_layout
from megalign.bridge.settings import Kernels
from megalign.cluster.allocation import Allocation, WorkerStep
from megalign.cluster.inputs import data_sources, model_sources
from megalign.config.loading import load_stored
from megalign.config.run import RunConfig
from megalign.data.readers.sources import find_source
from megalign.errors import UserError, explain_read_errors
from megalign.generation.launching.settings import INFERENCE_SERVERS
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.hub import download_model, locate_model
from megalign.monitoring.trackers import check_trackers
from megalign.platform.kernels import check_requested
from megalign.platform.packages import require_bridge
from megalign.serving.settings import load_worker
from megalign.serving.start import WORKERS
from megalign.serving.triton_server import check_installed
from megalign.training.checkpointing import resume
from megalign.training.job import Job
from megalign.training.run_folder import RunFolder


def check_job(allocation: Allocation, has_dependency: bool, fetch: bool) -> bool:
    """Check the job, and return False if its run has finished already.

    A job that depends on another may name models that do not exist yet. Without `fetch`, no weights are downloaded.
    """
    run = allocation.run
    folder = RunFolder(run)
    models = model_sources(allocation)
    gpus = run.slurm.gpus_per_node > 0
    check_requested(run.precision, run.kernels.transformer_engine, run.kernels.apex, run.kernels.attention, gpus)
    _check_packages(allocation)
    pending = {name for name in models.values() if has_dependency and _is_pending(name)}
    on_the_hub = {key: name for key, name in models.items() if name not in pending and not _is_folder(name)}
    weights = fetch or not on_the_hub
    for worker in allocation.workers:
        _check_worker(worker, worker.model not in pending, weights)
    if not (has_dependency and run.checkpoint.start_from):
        resume.check_before_loading(run, folder)
    unfinished = True
    if pending:
        _check_with_pending_models(allocation, pending)
    else:
        job = Job.prepare(_for_login_node(run), count=allocation.training.tasks, weights=weights)
        print(*(f"{name}: {data.summary()}" for name, data in job.data.named().items()), sep="\n")
        if weights and not has_dependency:
            auto_precision = "bf16" if gpus else "fp32"
            precision = auto_precision if run.precision == "auto" else run.precision
            job_run = run.model_copy(update={"precision": precision, "parallel": job.run.parallel})
            unfinished = resume.check_start(replace(job, run=job_run), folder)
    if not (fetch and unfinished):
        return unfinished
    # Preparing a job fetches only the models that its engines hold.
    for key, name in on_the_hub.items():
        if pending or key.startswith(("rewards", "workers.policy")) or (key == "model" and run.rollout.colocated):
            with explain_read_errors(f"{key}={name}"):
                download_model(name)
    return unfinished


def _check_packages(allocation: Allocation) -> None:
    """Check the packages of those steps that will run in this same Python environment."""
    if allocation.run.slurm.python or allocation.run.slurm.setup:
        return
    if not allocation.training.image:
        require_bridge()
        check_trackers(allocation.run.log)
    if any(worker.program not in INFERENCE_SERVERS and not worker.image for worker in allocation.workers):
        check_installed()


def _for_login_node(run: RunConfig) -> RunConfig:
    """Return the settings without fp8 and optional kernels, since this node may lack the job's GPUs and packages."""
    precision = "bf16" if run.precision == "fp8" else run.precision
    return run.model_copy(update={"precision": precision, "kernels": Kernels()})


def _is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _is_pending(name: str) -> bool:
    """Return whether a model is a local folder that does not exist yet.

    A name such as `sft/model` is taken to be on the hub, unless `sft` is a folder.
    """
    like_a_hub_name = name.count("/") < 2 and not name.startswith(("/", ".", "~"))
    return not _is_folder(name) and (not like_a_hub_name or ("/" in name and Path(name).parent.is_dir()))


def _check_worker(worker: WorkerStep, has_model: bool, weights: bool) -> None:
    try:
        if worker.program in INFERENCE_SERVERS:
            if has_model:
                locate_model(worker.model, trust_remote_code=False)
            return
        settings = load_worker(worker.program, worker.arguments)
        parallel = settings.run.parallel.for_world_size(worker.tasks)
        if has_model and weights:
            WORKERS[worker.program](replace(settings, run=_for_login_node(settings.run)), parallel)
        elif has_model:
            check_layout(HfCheckpoint.open(worker.model, scalar_head=worker.name != "policy").architecture, parallel)
    except UserError as error:
        raise UserError(f"workers.{worker.name}: {error}") from None


def _check_with_pending_models(allocation: Allocation, pending: set[str]) -> None:
    """Check as much as possible of a job whose models an earlier job has yet to produce.

    Such a model has the sizes and the tokenizer of the one that the earlier job starts from, so that one can stand in
    for it.
    """
    run = allocation.run
    run_pending = {name for key, name in model_sources(allocation).items() if not key.startswith("workers")} & pending
    producer = _producing_run(run.model) if run_pending == {run.model} else None
    if not run_pending or (producer and not producer.requirements.reward_head and not _is_pending(producer.model)):
        stand_in = _for_login_node(run)
        if producer:
            data = run.data.model_copy(update={"chat_template": run.data.chat_template or producer.data.chat_template})
            reference = None if run.reference == run.model else run.reference
            stand_in = stand_in.model_copy(update={"model": producer.model, "reference": reference, "data": data})
        Job.prepare(stand_in, count=allocation.training.tasks, weights=False)
        return
    for name, split in data_sources(run).items():
        find_source(name, split).identity()
    if (template := run.data.chat_template) and not Path(template).expanduser().exists() and template not in pending:
        locate_model(template, trust_remote_code=False)
    names = ", ".join(sorted(run_pending))
    print(f"warning: {names} does not exist yet, so the rows and the layout are checked only by the job")


def _producing_run(model: str) -> RunConfig | None:
    """Return the settings of the submitted run that will write this model, if there is one."""
    path = Path(model).expanduser()
    stored = path.parent / "slurm" / "settings.yaml"
    return load_stored(stored) if path.name == "model" and stored.is_file() else None
