"""What a refit needs from one generation server."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalign.bridge.adapters import Adapters
from megalign.bridge.buckets import TensorInfo
from megalign.generation.transfer.group import Backend, Invitation
from megalign.generation.transfer.settings import Method
from megalign.rpc.endpoint import Endpoint

ADAPTER_NAME = "megalign"
FUSED_PROJECTIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
INCOMPLETE = "incomplete"
"""A server's version label from the start of a refit to its end. No run accepts an answer that has this label."""


@dataclass(frozen=True)
class ServerProfile:
    """Which weights a server has, and how it can take new ones."""

    version: str
    ranks: int
    methods: tuple[Method, ...]
    backends: tuple[Backend, ...] = ()
    """The backends on which it can receive a broadcast, fastest first."""
    gpus: tuple[str, ...] = ()
    """The UUIDs of its GPUs, if it tells them."""
    max_lora_rank: int = 0
    lora_modules: frozenset[str] | None = None
    """The projections on which it allows a LoRA adapter, or None for any."""

    def takes(self, adapters: Adapters) -> bool:
        """Return whether the server can apply these adapters to the base weights itself."""
        modules = {name.rpartition(".")[2] for name in adapters.targets}
        allowed = {part for name in self.lora_modules or modules for part in (name, *FUSED_PROJECTIONS.get(name, ()))}
        model = adapters.model
        is_plain = not (adapters.full or adapters.vision_modules or model.experts or model.recurrent or model.latent)
        return is_plain and adapters.rank <= self.max_lora_rank and modules <= allowed


@dataclass(frozen=True)
class SharedBuffer:
    """A bucket in a GPU's memory that another process on that GPU can open (CUDA IPC)."""

    gpu: str
    """The GPU's UUID."""
    arguments: tuple[Any, ...]
    """The arguments of PyTorch's `rebuild_cuda_tensor`."""


class RefitTarget(ABC):
    """The routes with which one server takes weights. A subclass implements the methods that its profile lists.

    No method retries. Each raises `ServerUnavailableError` if a retry may help, and otherwise `WorkerError`.
    """

    uses_stored_names = True
    """Whether the server takes tensors as a checkpoint's files name and stack them, and not as the engine does."""
    holds_one_group = False
    """Whether joining a group ends the server's membership of any other."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.adapter: str | None = None
        """The name of the LoRA adapter that a request for answers has to ask for, if any."""

    @abstractmethod
    def profile(self) -> ServerProfile:
        """Ask the server which weights it has, and how it can take new ones."""

    @abstractmethod
    def pause(self, version: int) -> None:
        """Stop generation for a refit to `version`, and mark the server's weights as incomplete."""

    @abstractmethod
    def finish(self, version: int) -> None:
        """Label the weights, which are now complete, and let the paused server continue."""

    @abstractmethod
    def resume(self) -> None:
        """End any refit that was cut short, and unpause the server. Its weights stay marked as incomplete."""

    def begin_buckets(self, method: Method) -> None:  # noqa: B027
        """Prepare the paused server for `receive` or `receive_shared`."""

    def end_buckets(self) -> None:  # noqa: B027
        """Tell the server that it has got all the buckets."""

    def join(self, invitation: Invitation, first_rank: int) -> None:
        """Make the server's ranks members of a broadcast group, from `first_rank` on."""
        raise NotImplementedError

    def leave(self, group: str) -> None:  # noqa: B027
        """Make the server leave a group, if it is a member."""

    def receive(self, contents: Sequence[TensorInfo], group: str) -> None:
        """Make the server take the bucket that is being broadcast."""
        raise NotImplementedError

    def receive_shared(self, contents: Sequence[TensorInfo], buffers: Sequence[SharedBuffer]) -> None:
        """Make each of the server's ranks copy a bucket from the buffer on its own GPU."""
        raise NotImplementedError

    def load_folder(self, folder: Path) -> None:
        """Make the server load a whole Hugging Face model."""
        raise NotImplementedError

    def load_adapter(self, folder: Path) -> None:
        """Make the server load a `peft` adapter as `ADAPTER_NAME`, in the place of any earlier one."""
        raise NotImplementedError

    def unload_adapter(self) -> None:
        """Remove the adapter `ADAPTER_NAME`, if the server has it."""
        raise NotImplementedError
