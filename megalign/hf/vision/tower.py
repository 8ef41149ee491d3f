"""Run a model's own `transformers` vision tower, and keep its embeddings for as long as a step needs them."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from megalign.data.images.image import Image
from megalign.hf.architecture import EMBEDDING
from megalign.hf.checkpoint import HfCheckpoint
from megalign.hf.vision.pixels import PixelLoader
from megalign.platform import stall
from megalign.platform.device import CUDA, device, on_device, to_host, without_cudnn_attention

BATCH_BYTES = 2**27 if CUDA else 0
"""The most pixel data in one call of the tower. One image already keeps a CPU busy."""
GPU_TRAINING_BATCH_BYTES = 2**23
"""The same limit while the encoder saves its activations, which are a few hundred times as large as its input."""


class VisionTower:
    """The vision encoder and the projector of a checkpoint, on this rank's device.

    An image's *features* are the tower's embeddings for its tokens: [image tokens, levels, hidden].
    """

    def __init__(self, checkpoint: HfCheckpoint, dtype: torch.dtype, load: bool = True) -> None:
        """Build the tower. Without `load`, its parameters have shapes but no memory."""
        self.architecture, self.processor = checkpoint.require_vision(), checkpoint.image_processor
        self.pixels = PixelLoader(self.processor)
        self.model = self.architecture.build(dtype).eval()
        if load:
            weights = {
                name.removeprefix("model."): each.to(device(), dtype) for name, each in checkpoint.vision_tensors()
            }
            self.model.load_state_dict(weights, strict=False, assign=True)
            self.model.to(device())
        self.model.requires_grad_(False)
        self.parameters: dict[str, torch.nn.Parameter] = dict(self.model.named_parameters("model"))
        """The parameters by their names in `VisionArchitecture.shapes`. Call `clear_cache` after changing one."""
        self.images_computed = 0
        """The number of times that an image has gone through the tower."""
        self._cache = OrderedDict[Image, Tensor]()
        self._capacity = 0

    @property
    def learns(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters.values())

    def features(self, images: Sequence[Image]) -> list[Tensor]:
        """Return each image's features on the device, without gradients. Only those not in the cache are computed."""
        self.reserve(len(set(images)))
        found = {image: self._cache[image].to(device(), non_blocking=True) for image in images if image in self._cache}
        with torch.no_grad():
            found |= self.compute([image for image in dict.fromkeys(images) if image not in found])
        self.add_to_cache(found.items())
        return [found[image] for image in images]

    def compute(self, images: Sequence[Image]) -> Iterator[tuple[Image, Tensor]]:
        """Run images through the tower, and yield each one with its features. The cache is not used."""
        return (item for batch in self.compute_batches(images) for item in batch.items())

    def compute_batches(self, images: Sequence[Image]) -> Iterator[dict[Image, Tensor]]:
        """Run distinct images through the tower, and yield the features that each call of the tower gives."""
        for batch in self._batches(images):
            stall.heartbeat()
            inputs = {name: on_device(torch.cat([pixels[name] for _, pixels in batch])) for name in batch[0][1]}
            with without_cudnn_attention():
                outputs = self.model.get_image_features(**inputs, return_dict=True)
            levels = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
            features = torch.stack([torch.cat(list(level)) for level in levels], 1)
            self.images_computed += len(batch)
            counts = [self.processor.layout(image).tokens for image, _ in batch]
            yield dict(zip((image for image, _ in batch), features.split(counts), strict=True))

    def prefetch(self, images: Iterable[Image]) -> None:
        """Start to decode the images whose features are not in the cache. Any thread may call this."""
        self.pixels.prefetch(image for image in images if image not in self._cache)

    def reserve(self, count: int) -> None:
        """Let the cache hold at least `count` images.

        It is as large as the largest call, so it serves all the passes of a step and does not grow with the dataset.
        """
        self._capacity = max(self._capacity, count)

    def add_to_cache(self, features: Iterable[tuple[Image, Tensor]]) -> None:
        """Keep features in host memory, in place of those that have gone unused for longest."""
        for image, tensor in features:
            if image not in self._cache:
                self._cache[image] = to_host(tensor.detach())
            self._cache.move_to_end(image)
        while len(self._cache) > self._capacity:
            self._cache.popitem(last=False)

    def clear_cache(self) -> None:
        """Empty the cache, because the weights have changed."""
        self._cache.clear()

    def _batches(self, images: Sequence[Image]) -> Iterator[list[tuple[Image, dict[str, Tensor]]]]:
        """Group consecutive images whose inputs can be concatenated."""
        batch: list[tuple[Image, dict[str, Tensor]]] = []
        saves_activations = torch.is_grad_enabled() and all(each.requires_grad for each in self.parameters.values())
        size, limit = 0, min(BATCH_BYTES, GPU_TRAINING_BATCH_BYTES) if saves_activations else BATCH_BYTES
        for image, pixels in zip(images, self.pixels.load(images), strict=True):
            if batch and (size >= limit or pixels["pixel_values"].shape[1:] != batch[0][1]["pixel_values"].shape[1:]):
                yield batch
                batch, size = [], 0
            batch.append((image, pixels))
            size += pixels["pixel_values"].nbytes
        if batch:
            yield batch


_frozen_towers = WeakValueDictionary[object, VisionTower]()


def frozen_tower(checkpoint: HfCheckpoint, dtype: torch.dtype) -> VisionTower:
    """Return a tower that nobody may change. A policy, its reference and its critic share it, and so its cache."""
    key = checkpoint.folder.resolve(), checkpoint.files[EMBEDDING].values_location[0].stat().st_mtime_ns, dtype
    return _frozen_towers.get(key) or _frozen_towers.setdefault(key, VisionTower(checkpoint, dtype))
