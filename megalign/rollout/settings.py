"""The `rollout` section of a run's settings. This module does not import torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megalign.generation.launching.settings import INFERENCE_SERVERS, ServerSettings
from megalign.generation.settings import DEFAULT_BATCH_SIZE, BuiltinGeneratorSettings, Sampling, StopStrings, TopP
from megalign.generation.transfer.settings import METHODS, TransferSettings
from megalign.rollout.episodes.settings import EpisodeSettings
from megalign.rpc.settings import RetryPolicy, Url
from megalign.settings import Settings, comma_separated

GAP_LIMITS = {"fp32": 1e-3, "bf16": 0.2, "fp8": 0.5, "quantised": 1.0}
"""The default of `rollout.max_gap` for each precision."""


class SamplingOverrides(Settings):
    """Sampling parameters for evaluation. One that is None keeps its value from training."""

    samples: PositiveInt | None = None
    """The number of answers per held-out prompt. By default, as in training."""
    max_new_tokens: PositiveInt | None = None
    """The maximum number of tokens in an answer. By default, as in training."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature; 0 means greedy decoding. By default, as in training."""
    top_p: TopP | None = None
    """The nucleus sampling threshold. By default, as in training."""
    top_k: PositiveInt | None = None
    """The number of likeliest tokens to sample from. By default, as in training."""
    stop: StopStrings | None = None
    """The stop strings. By default, as in training."""


class RolloutEvalSettings(SamplingOverrides):
    passing: float = 1.0
    """The minimum reward at which an answer counts as right in `pass@k` and `mean@k`. It is not used for an answer
    that has an `acc`."""
    sets: dict[str, SamplingOverrides] = {}
    """Sampling keys that apply only to the evaluation set `data.eval.NAME`."""


class AsyncSettings(Settings):
    """How far generation may run ahead of training."""

    max_staleness: Annotated[int, Field(ge=0, le=16)] = 0
    """Above 0, the servers keep generating during the update. A token is left out of the loss if the weights that
    sampled it are more than this many steps old; at most 16. See docs/async.md."""
    in_order: bool = False
    """With `max_staleness`: make each step wait for its own batch of prompts, so that no token is ever too old. By
    default, later groups overtake a slow one when the servers run out of work."""


class RolloutSettings(
    RetryPolicy, AsyncSettings, Sampling, BuiltinGeneratorSettings, TransferSettings, EpisodeSettings
):
    """How an online method generates its answers."""

    engine: Literal["hf", "triton", "vllm", "sglang"] = "hf"
    """The generation engine: `hf` runs `transformers` inside the training processes; `triton`, `vllm` and `sglang`
    are servers. See docs/servers.md."""
    urls: Annotated[tuple[Url, ...], comma_separated] = ()
    """The URLs of the generation servers, as a list or separated by commas. Without them, the run starts vLLM or
    SGLang on its own devices."""
    server: ServerSettings = ServerSettings()
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The trainer computes its log-probs, entropy and KL at this temperature too."""
    batch_size: PositiveInt = DEFAULT_BATCH_SIZE
    """The number of answers that a rank generates at once. It sets the size of the KV cache."""
    truncated: Literal["keep", "mask", "penalise"] = "keep"
    """What to do with an answer that reaches the token limit: `keep` it; `penalise` lowers its reward; `mask` leaves
    it out of the loss and its denominators, though its reward still counts in a baseline."""
    truncation_penalty: NonNegativeFloat = 1.0
    """The amount that `truncated=penalise` subtracts from the reward."""
    max_gap: PositiveFloat | None = None
    """The largest allowed `logprob_gap`, the mismatch between sampler and trainer: by default, 1e-3 in fp32, 0.2 in
    bf16, 0.5 in fp8 and 1 under `quantize.format`. See docs/online.md#the-gap."""
    save_every: NonNegativeInt = 1
    """The number of steps between saved rollouts. 0 saves none."""
    eval: RolloutEvalSettings = RolloutEvalSettings()

    @model_validator(mode="after")
    def _check_engine_keys(self) -> Self:
        if self.engine == "hf" and (self.urls or self.max_staleness):
            raise ValueError("urls and max_staleness are for servers: set rollout.engine to triton, vllm or sglang")
        if self.engine == "triton" and not self.urls:
            raise ValueError("engine=triton needs rollout.urls")
        if self.colocated and self.max_staleness and self.server.sleep is not False:
            raise ValueError("max_staleness needs servers that never sleep: give urls, or set server.sleep=false")
        if self.transfer not in (methods := ("auto", *METHODS[self.engine])):
            raise ValueError(f"with engine={self.engine}, transfer must be {' or '.join(methods)}")
        if self.transfer == "ipc" and self.urls:
            raise ValueError("transfer=ipc is for servers that the run starts on its own GPUs: leave out rollout.urls")
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("urls names a server twice")
        if self.engine == "vllm" and self.temperature != 1 and self.top_p < 1:
            raise ValueError("vLLM has no log-probs after the temperature and before top_p: leave one of them at 1")
        if self.engine == "vllm" and self.temperature != 1 and self.top_k:
            raise ValueError("vLLM has no log-probs after the temperature and before top_k: set only one of them")
        return self

    @property
    def colocated(self) -> bool:
        """Whether the run starts its generation servers itself, on its own devices."""
        return self.engine in INFERENCE_SERVERS and not self.urls

    def eval_sampling(self, name: str) -> Sampling:
        """Return the sampling of the evaluation set `name`. Its keys override `eval`'s, which override training's."""
        keys = set(Sampling.model_fields)
        merged: dict[str, Any] = {}
        for layer in (self, self.eval, self.eval.sets.get(name, SamplingOverrides())):
            merged |= layer.model_dump(include=keys, exclude_none=True)
        return Sampling(**merged)
