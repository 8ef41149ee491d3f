"""Work out the command that starts a vLLM or SGLang server for a run, whether colocated or as a worker of `submit`."""

from collections.abc import Sequence

from megalign.config.run import RunConfig
from megalign.data.images.processor import ImageProcessor
from megalign.generation.launching.settings import ServerCommand
from megalign.generation.servers.images import resolution_flags
from megalign.generation.servers.inference_server import EXPERTS_FLAG
from megalign.generation.servers.vllm import logprobs_modes
from megalign.generation.transfer.settings import server_options

DEFAULT_COMMANDS = {"vllm": ("vllm", "serve"), "sglang": ("python3", "-m", "sglang.launch_server")}
VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's `--max-lora-rank` accepts."""

type Flags = dict[str, str | float | bool]
"""Each flag's value. True stands for a flag that takes none, and False for one that is left out."""


def server_command(
    run: RunConfig,
    model: str,
    tp: int,
    on_gpu: bool,
    keep_weights: bool = False,
    arguments: Sequence[str] = (),
    image_processor: ImageProcessor | None = None,
) -> ServerCommand:
    """Return the command of a server with `tp` GPUs. `arguments` are more of the user's flags.

    With `keep_weights`, the server has to keep its weights while it sleeps. Give the model's `image_processor` if
    the prompts may have images.
    """
    rollout, settings = run.rollout, run.rollout.server
    is_fp32 = run.precision == "fp32" or (run.precision == "auto" and not on_gpu)
    shares_gpus = on_gpu and rollout.colocated
    sleeps = shares_gpus and settings.sleeps(on_gpu)
    flags: Flags = {
        "--dtype": "float32" if is_fp32 else "bfloat16",
        "--trust-remote-code": run.trust_remote_code,
        EXPERTS_FLAG: rollout.router_replay,
    }
    # The servers' own allocators, which let them sleep, do not work with `expandable_segments`.
    variables = {"PYTORCH_CUDA_ALLOC_CONF": "", "PYTORCH_ALLOC_CONF": ""} if sleeps else {}
    if rollout.engine == "vllm":
        names_model = [model]
        variables["VLLM_SERVER_DEV_MODE"] = "1"
        flags |= {
            "--tensor-parallel-size": tp,
            "--logprobs-mode": logprobs_modes(rollout)[0],
            # Otherwise the model's `generation_config.json` could cap the length of our answers.
            "--generation-config": "vllm",
            "--gpu-memory-utilization": shares_gpus and settings.memory,
            # A part of a GPU may be too small for the model's whole context.
            "--max-model-len": shares_gpus and "auto",
            "--enable-sleep-mode": sleeps,
        }
    else:
        names_model = ["--model-path", model]
        flags |= {
            "--tp-size": tp,
            # Otherwise an idle server spins on cores that the trainer could use.
            "--sleep-on-idle": rollout.colocated,
            "--mem-fraction-static": shares_gpus and settings.memory,
            "--enable-memory-saver": sleeps,
            "--enable-weights-cpu-backup": sleeps and keep_weights,
        }
    if image_processor:
        flags |= resolution_flags(rollout.engine, image_processor, run.data.max_image_tokens)
        # Without this flag, SGLang runs Gemma 3's language model alone.
        flags["--enable-multimodal"] = rollout.engine == "sglang"
    for_refits, refit_variables = server_options(rollout.engine, rollout, on_gpu, rollout.colocated)
    # A colocated server gets merged weights instead of an adapter, and so does any server if more than it is trained.
    if run.lora.rank and on_gpu and not rollout.colocated and not run.lora.full and run.vision.train == "none":
        flags |= _lora_flags(rollout.engine, run.lora.rank)
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    start, last = settings.command or DEFAULT_COMMANDS[rollout.engine], [*settings.args, *arguments]
    words = [model if word == "{model}" else word for word in start] + ([] if "{model}" in start else names_model)
    words += [*_words(flags, given=[*start, *last]), *for_refits, *last]
    return ServerCommand(rollout.engine, words, variables | refit_variables)


def _lora_flags(engine: str, rank: int) -> Flags:
    if engine == "sglang":
        return {"--enable-lora": True, "--max-lora-rank": rank, "--lora-target-modules": "all"}
    allowed = next((each for each in VLLM_LORA_RANKS if each >= rank), None)
    return {"--enable-lora": True, "--max-lora-rank": allowed} if allowed else {}


def _words(flags: Flags, given: Sequence[str]) -> list[str]:
    """Return the flags as words, except those that the user has `given`."""
    taken = {word.partition("=")[0].replace("_", "-") for word in given}
    words = []
    for flag, value in flags.items():
        if value is not False and flag not in taken:
            words += [flag] if value is True else [flag, str(value)]
    return words
