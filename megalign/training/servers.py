"""Connect a run to its generation servers and model workers, and start the servers that it runs itself."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

from megalign.bridge.export import write_model
from megalign.data.prompts import group_prompts
from megalign.errors import as_user_error
from megalign.generation.launching.colocation import SleepingGenerator, colocated_servers
from megalign.generation.remote import RemoteGenerator
from megalign.generation.server_pool import ServerPool
from megalign.generation.servers.generation_server import GenerationServer
from megalign.generation.servers.inference_server import ServerRequirements
from megalign.generation.servers.sglang import Sglang, SglangEndpoint
from megalign.generation.servers.triton import TritonPolicy
from megalign.generation.servers.vllm import Vllm
from megalign.generation.transfer.sender import WeightSender
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.files import config_files
from megalign.hf.unused_tensors import carry_unused, find_unused
from megalign.platform import ranks
from megalign.platform.device import CUDA, dtype_of
from megalign.platform.thread_pool import DaemonThreadPool
from megalign.recipes.requirements import RemoteModel, RemoteSetup
from megalign.rollout.episodes.process import raise_open_file_limit
from megalign.rpc.endpoint import ApiKey, Endpoint
from megalign.rpc.triton_client import WorkerRequirements
from megalign.run_context import RunContext
from megalign.training.data import call_context
from megalign.training.job import Job
from megalign.training.server_command import server_command


@dataclass(frozen=True)
class Servers:
    generator: RemoteGenerator | None
    models: dict[str, RemoteModel]
    """The clients of the recipe's models that run on workers, by role."""


@contextmanager
def connect_servers(job: Job, output: Path, context: RunContext, keep_weights: bool = False) -> Iterator[Servers]:
    """Connect to the run's generation servers and model workers, and check that each one suits the policy.

    With `keep_weights`, the generation servers are only sampled from, and never refitted.
    """
    settings, generator, models = job.run.rollout, None, dict[str, RemoteModel]()
    run_id = sha256(os.fsencode(output.resolve())).hexdigest()[:16]
    ranks.connect()
    with ExitStack() as stack:
        # The workers come first, so that a fault in one shows before any server is started.
        for role, model in job.run.requirements.models.items():
            if model.connect:
                setup = RemoteSetup(job.checkpoint, job.steps, run_id, context, job.data.has_images)
                models[role] = model.connect(setup)
                stack.enter_context(closing(models[role])).check()
        if job.run.online and settings.engine != "hf":
            urls: Sequence[str] = settings.urls
            key = None
            if settings.colocated:
                urls, key = stack.enter_context(_own_servers(job, output / "servers", context))
            folder = Path(settings.folder or output).expanduser().resolve() / f".refit-{run_id}"
            generator = stack.enter_context(closing(_generator(job, urls, key, folder, context, keep_weights)))
            generator.check()
        yield Servers(generator, models)


def _generator(
    job: Job, urls: Sequence[str], key: ApiKey | None, folder: Path, context: RunContext, keep_weights: bool
) -> RemoteGenerator:
    """Return the generator for these servers. Without a `key`, they are sent the tokens in the environment."""
    settings, sender, pool = job.run.rollout, None, None
    kind = SglangEndpoint if settings.engine == "sglang" and not key else partial(Endpoint, key=key)

    def endpoints() -> list[Endpoint]:
        return [kind(url, "rollout", settings.timeout, settings.retries, context) for url in urls]

    if not keep_weights:
        dtype = dtype_of(job.run.precision)
        sender = WeightSender(settings.engine, endpoints(), job.checkpoint, dtype, settings, folder, settings.colocated)
    if ranks.rank() == 0:
        # Each request in flight takes a socket.
        raise_open_file_limit()
        pool = ServerPool(_clients(job, endpoints(), sender), settings.batch_size, keep_weights)
    if settings.colocated and settings.server.sleeps(CUDA):
        return SleepingGenerator(pool, sender, context, _keeps_weights_asleep(job.checkpoint))
    return RemoteGenerator(pool, sender, context)


def _clients(job: Job, endpoints: list[Endpoint], sender: WeightSender | None) -> list[GenerationServer]:
    settings, model = job.run.rollout, job.checkpoint
    if settings.engine == "triton":
        return [TritonPolicy(each, model.stop_tokens(), WorkerRequirements("policy", model)) for each in endpoints]
    client: type[Vllm | Sglang] = Vllm if settings.engine == "vllm" else Sglang
    requirements = ServerRequirements(model, dtype_of(job.run.precision), settings, *_needed_context(job))
    return [
        client(each, requirements, sender.targets[index] if sender else None) for index, each in enumerate(endpoints)
    ]


def _needed_context(job: Job) -> tuple[int, str]:
    """Return the most tokens that a prompt and its answer can have together, and where that number comes from."""
    settings, limit = job.run.rollout, call_context(job.run, job.checkpoint)
    if settings.user_code:
        return limit, f"an episode may fill {'' if settings.max_context else 'the default of '}rollout.max_context"
    lengths = []
    for name, data in job.data.named().items():
        sampling = settings.eval_sampling(name.partition("/")[2]) if name in job.data.evals else settings
        lengths.append((len(group_prompts([data.largest()])[0].tokens), sampling.max_new_tokens, name))
    prompt, answer, name = max(lengths, key=lambda each: each[0] + each[1])
    return min(limit, prompt + answer), f"the longest prompt of {name} has {prompt}, and max_new_tokens is {answer}"


def may_send_images(job: Job) -> bool:
    """Return whether a prompt may have images. An environment or an agent may show some that are not in the data."""
    has_images = job.run.rollout.user_code or any(data.has_images for data in job.data.named().values())
    return bool(has_images and job.checkpoint.vision)


def _keeps_weights_asleep(model: HfCheckpoint) -> bool:
    """Return whether a sleeping server has to keep its weights. A refit leaves out a frozen tower, for example."""
    return model.is_multimodal


@contextmanager
def _own_servers(job: Job, folder: Path, context: RunContext) -> Iterator[tuple[list[str], ApiKey]]:
    """Start servers on the run's own devices, and yield their URLs and their key. `folder` gets their logs."""
    settings, model = job.run.rollout, job.checkpoint
    context.print(f"starting {settings.engine}; its logs are in {folder}")
    with _loadable_model(job, folder / "model") as path:
        tp = settings.server.tp if CUDA else 1
        processor = model.image_processor if may_send_images(job) else None
        command = server_command(job.run, str(path), tp, CUDA, _keeps_weights_asleep(model), image_processor=processor)
        with colocated_servers(command, settings.server, folder) as (urls, token):
            yield urls, ApiKey(token, "another program may have taken the server's port")


@contextmanager
def _loadable_model(job: Job, copy: Path) -> Iterator[Path]:
    """Yield a folder from which a server loads a model with the run's tokenizer and tensors.

    That is the model's own folder, unless the run has changed the model. Then `copy` holds it until the run ends.
    """
    model = job.checkpoint
    is_untied = model.stored_config.get("tie_word_embeddings") and not model.config.tie_word_embeddings
    if not (model.added or model.stored_vocabulary or model.quantization or is_untied):
        # The run has downloaded only the files that it reads itself, which may leave out a vision tower.
        for name in set(model.stored_tensors().values()):
            model.fetch(name)
        yield model.folder.resolve()
        return

    def write() -> None:
        shutil.rmtree(copy, ignore_errors=True)
        dtype, unused = dtype_of(job.run.precision), find_unused(model) if model.is_multimodal else {}
        weights = ((name, model.tensor(name).to(dtype)) for name in model.architecture.shapes)
        with as_user_error(f"write to {copy}"):
            write_model(copy, *carry_unused(weights, config_files(model, dtype), unused, model))

    try:
        with closing(DaemonThreadPool()) as thread:
            ranks.await_rank_0(thread.submit(write) if ranks.rank() == 0 else None)
        yield copy.resolve()
    finally:
        if ranks.rank() == 0:
            shutil.rmtree(copy, ignore_errors=True)
