"""Send the weights, or a LoRA adapter, through a folder that the run and its servers share."""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from operator import methodcaller
from pathlib import Path
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megalign.bridge.adapters import Adapters
from megalign.bridge.buckets import Bucket, pack
from megalign.bridge.export import write_adapter, write_files
from megalign.bridge.stream import Selection
from megalign.errors import WorkerError, error_reason
from megalign.generation.transfer.attempt import InFlight, RefitAttempt, in_thread
from megalign.generation.transfer.transport import Transport
from megalign.hf.checkpoint import CONFIG, WEIGHTS_INDEX, HfCheckpoint
from megalign.hf.files import config_files
from megalign.hf.unused_tensors import carry_unused, find_unused
from megalign.platform import ranks


class FolderTransport(Transport):
    """The transfer method `folder`.

    The first ranks of all the pipeline stages write at once, one file for each bucket. The servers pause only to load
    those files.
    """

    def __init__(self, path: Path, model: HfCheckpoint, dtype: torch.dtype) -> None:
        self._path, self._model, self._dtype = path, model, dtype
        self._adapter_folder: Path | None = None
        # A run that was killed may have left a copy of the model here.
        self.close()

    def send(self, attempt: RefitAttempt) -> None:
        folder = self._new_folder()
        try:
            self._write_model(attempt, folder)
            attempt.pause_servers(methodcaller("load_folder", folder))
        finally:
            if ranks.rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def send_adapter(self, attempt: RefitAttempt, adapters: Adapters) -> None:
        """Send the adapter alone. Its folder stays until the next one is loaded, as a server may read it again."""
        folder, tensors = self._new_folder(), attempt.weights.read(Selection("adapter"))
        if ranks.rank() == 0:
            with self._failing_all(attempt):
                write_adapter(folder, self._model.name, adapters, tensors)
        deque(tensors, maxlen=0)
        attempt.share_failures()
        attempt.pause_servers(methodcaller("load_adapter", folder))
        if self._adapter_folder and ranks.rank() == 0:
            shutil.rmtree(self._adapter_folder, ignore_errors=True)
        self._adapter_folder = folder

    def close(self) -> list[Future[None]]:
        if ranks.rank() == 0:
            shutil.rmtree(self._path, ignore_errors=True)
        return []

    @cached_property
    def _files(self) -> dict[str, bytes]:
        return config_files(self._model, self._dtype)

    def _new_folder(self) -> Path:
        # A name is never used twice, so that no machine reads an earlier version from its cache.
        return self._path / ranks.broadcast_on_host(uuid4().hex)

    def _write_model(self, attempt: RefitAttempt, folder: Path) -> None:
        place, in_flight = attempt.weights.place, InFlight()

        def write(tensors: Iterable[tuple[str, Tensor]], prefix: str) -> dict[str, str]:
            """Return the name of the file to which each tensor has been written."""
            written: dict[str, str] = {}
            for bucket in pack(tensors):
                name = f"{prefix}-{len(written):06}.safetensors"
                written |= {info.name: name for info in bucket.contents}
                in_flight.start(len(bucket.data), partial(self._start_file, attempt, bucket, folder / name))
                del bucket
            in_flight.wait()
            return written

        tensors = attempt.read(own_stage=True, in_flight=in_flight)
        index = write(tensors, f"stage{place.stage}") if place.is_first else {}
        deque(tensors, maxlen=0)
        index = {name: file for part in ranks.gather_on_host(index) for name, file in part.items()}
        attempt.check_complete()
        if ranks.rank() == 0:
            # A server loads the whole of a multimodal model again, so it needs the frozen part of its vision tower too.
            unused = find_unused(self._model) if self._model.is_multimodal else {}
            frozen = {name: tensor for name, tensor in unused.items() if name not in index}
            frozen_tensors, files = carry_unused((), self._files, frozen, self._model)
            index |= write(frozen_tensors, "frozen")
        attempt.share_failures()
        if ranks.rank() == 0 and attempt.targets:
            with self._failing_all(attempt):
                write_files(folder, files | {WEIGHTS_INDEX: json.dumps({"metadata": {}, "weight_map": index}).encode()})
                # safetensors makes files that only their owner can read, whatever the umask.
                for file in set(index.values()):
                    shutil.copymode(folder / CONFIG, folder / file)
        attempt.share_failures()

    def _start_file(self, attempt: RefitAttempt, bucket: Bucket, path: Path) -> Callable[[], None] | None:
        def write() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(Bucket(bucket.contents, bucket.data.cpu()).tensors(), path, metadata={"format": "pt"})

        def finish() -> None:
            with self._failing_all(attempt):
                written.result()

        if not attempt.targets:
            return None
        written = in_thread(write)
        return finish

    @contextmanager
    def _failing_all(self, attempt: RefitAttempt) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            failure = WorkerError(f"cannot write to {self._path} (rollout.folder): {error_reason(error)}")
            attempt.fail(dict.fromkeys(attempt.targets, failure))
