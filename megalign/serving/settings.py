"""A worker's settings: the run's keys that affect its model, and the sections `serve` and `critic`."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megalign.config.keys import check_keys, dotted, fields_of, validate
from megalign.config.limits import check_limits
from megalign.config.overrides import apply_overrides
from megalign.config.run import RunConfig
from megalign.errors import UserError, closest_match
from megalign.settings import Settings, comma_separated

PORTS = {"reward": 5555, "critic": 5556, "policy": 5557}

LOADING_KEYS = ["precision", "trust_remote_code"]
FORWARD_PASS_KEYS = ["kernels.*", "train.microbatch_tokens", "train.max_microbatch_tokens", "train.share_prefixes"]
SHARED_KEYS = ["model", *LOADING_KEYS, "serve.*"]
ENGINE_KEYS = [*SHARED_KEYS, "parallel.*", *FORWARD_PASS_KEYS, "data.max_image_pixels"]
TEMPLATE_KEYS = ["data.chat_template", "data.template_kwargs"]
IMAGE_KEYS = ["data.max_image_tokens", "data.max_image_pixels"]
GENERATOR_KEYS = ["rollout.batch_size", "rollout.prefix_cache_gib", "rollout.cuda_graphs"]
OPTIMIZER_KEYS = [f"optim.{key}" for key in ("lr", "weight_decay", "clip", "betas", "eps", "offload")]
KEYS = {
    "reward": ENGINE_KEYS,
    "critic": [
        *ENGINE_KEYS,
        *TEMPLATE_KEYS,
        *OPTIMIZER_KEYS,
        *("output", "seed", "critic.*", "lora.*", "train.batch_size", "train.recompute", "checkpoint.keep"),
    ],
    "policy": [*SHARED_KEYS, *TEMPLATE_KEYS, *IMAGE_KEYS, "parallel.dp", *GENERATOR_KEYS],
}
"""The keys that each kind of worker accepts, as `fnmatch` patterns."""


class Serve(Settings):
    host: str = Field("127.0.0.1", min_length=1)
    """The IPv4 address or host name to listen on. Any but loopback needs a token. See docs/workers.md#the-token."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """The port. By default it is 5555 for `reward`, 5556 for `critic` and 5557 for `policy`. 0 takes a free one."""
    require_token: bool = True
    """Whether requests need the token. With false, anyone who can reach the port may call the worker."""
    delay_ms: Annotated[float, Field(ge=0, le=60_000)] = 2.0
    """How long a request may wait for others to join its batch (Triton's maximum queue delay)."""
    preferred_sizes: Annotated[tuple[PositiveInt, ...], comma_separated] = ()
    """Row counts at which a batch runs without waiting any longer (Triton's preferred batch sizes)."""
    max_rows: Annotated[int, Field(ge=1, lt=2**31)] = 16384
    """The maximum number of rows in a request, and in a batch."""
    max_tokens: PositiveInt = 2**26
    """The maximum number of tokens in a request, including padding. For a policy, it also limits the answers."""
    max_image_bytes: PositiveInt = 2**25
    """The maximum size in bytes of all the image files of one prompt."""

    @model_validator(mode="after")
    def _sizes_are_allowed(self) -> Self:
        if max(self.preferred_sizes, default=0) > self.max_rows:
            raise ValueError(f"preferred_sizes must be at most max_rows={self.max_rows}")
        return self


class ServedCritic(Settings):
    layers: PositiveInt | None = None
    """Keep only this many of the model's first layers."""
    clip: PositiveFloat = 0.2
    """The clipping range of the value loss, like `ppo.critic.clip`."""
    reward: str | None = Field(None, min_length=1)
    """A reward model that has the critic's tokenizer. The worker then serves rewards too."""


@dataclass(frozen=True)
class WorkerSettings:
    kind: str
    run: RunConfig
    serve: Serve
    critic: ServedCritic

    @property
    def port(self) -> int:
        return PORTS[self.kind] if self.serve.port is None else self.serve.port


def load_worker(kind: str, overrides: Sequence[str]) -> WorkerSettings:
    """Return the settings of a worker of this kind, from `key=value` arguments."""
    if kind not in KEYS:
        raise UserError(f"{kind!r} is no kind of worker: there are {', '.join(KEYS)}")
    given = apply_overrides({}, overrides)
    sections = fields_of(RunConfig) | {"serve": Serve, "critic": ServedCritic}
    known = [key for key in dotted(sections) if any(fnmatchcase(key, each) for each in KEYS[kind])]
    for key in _dotted_keys(given):
        if not any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in known):
            raise UserError(f"a {kind} worker has no key {key}; the nearest is {closest_match(key, known)}")
    check_keys(given, sections, known=known)
    given = {key: value for key, value in given.items() if value is not None}
    serve = validate(Serve, given.pop("serve", {}), "serve.")
    critic = validate(ServedCritic, given.pop("critic", {}), "critic.")
    run = validate(RunConfig, {"method": "sft", "data": {}} | given, "")
    check_limits(run.model_dump(mode="json"))
    return WorkerSettings(kind, run, serve, critic)


def _dotted_keys(given: dict[str, Any]) -> list[str]:
    """Return the given keys to a depth of two, such as `model` and `parallel.tp`."""
    return [
        key
        for name, value in given.items()
        for key in ([f"{name}.{each}" for each in value] if isinstance(value, dict) else [name])
    ]
