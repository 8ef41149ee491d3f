"""The vision tower's part of a pass: its forward pass before the pipeline runs, and its backward pass afterwards.

Every rank holds the whole tower. The ranks of a data-parallel replica split its distinct images among themselves, so
an image is computed once, however many samples, microbatches and pipeline stages use it.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import megalign.platform.patches.import_megatron  # noqa: F401
from megalign.data.images.image import Image
from megalign.engine.tree import PrefixTree
from megalign.errors import UserError
from megalign.hf.vision.positions import image_token_runs, three_axis_positions
from megalign.hf.vision.tower import VisionTower
from megalign.modeling.images import PassFeatures
from megalign.modeling.microbatch import MicrobatchImages
from megalign.platform import ranks
from megalign.platform.device import device

from megatron.core import parallel_state


def own_images(trees: Sequence[PrefixTree]) -> list[Image]:
    """Return this rank's share of the images in its replica's microbatches."""
    within_stage, pipeline = _replica_groups()
    first, count = pipeline.rank() * within_stage.size() + within_stage.rank(), pipeline.size() * within_stage.size()
    return _distinct_images(trees)[first::count]


class ImagePass:
    """The images of one pass. Every rank makes one if any sample of the pass has an image."""

    def __init__(self, tower: VisionTower, trees: Sequence[PrefixTree], learns: bool, kept_patches: float) -> None:
        """Compute the features of the trees' images, and give them to every rank of the replica.

        If the tower `learns`, it keeps the activations of up to `kept_patches` patches for `backward`, and recomputes
        those of the other images there. Keeping them all would take memory in proportion to the batch size.
        """
        self.tower, self.trees = tower, trees
        self.with_graph: dict[Image, Tensor] = {}
        with ranks.failing_together():
            self.rows = self._feature_rows()
            own = own_images(trees)
            patches = accumulate(len(self.rows[image]) * tower.architecture.patches_per_token for image in own)
            kept = sum(total <= kept_patches for total in patches) if learns else 0
            with torch.enable_grad():
                self.with_graph = dict(tower.compute(own[:kept]))
            self.without_graph = own[kept:]
            # Afterwards the cache holds all the replica's images, so that any rank can supply any in a later pass.
            tower.reserve(len(self.rows))
            computed = self.with_graph | dict(zip(self.without_graph, tower.features(self.without_graph), strict=True))
        shape = sum(map(len, self.rows.values())), tower.architecture.levels, tower.architecture.hidden_size
        values = torch.zeros(shape, dtype=tower.model.dtype, device=device())
        for image, features in computed.items():
            self._part(values, image).copy_(features.detach())
        _sum_over_replica(values)
        if not learns:
            tower.add_to_cache((image, self._part(values, image)) for image in self.rows)
        self.features = PassFeatures(values, torch.zeros_like(values, dtype=torch.float32) if learns else None)

    def of_microbatch(self, tree: PrefixTree) -> MicrobatchImages | None:
        if not tree.images:
            return None
        model, processor = self.tower.architecture, self.tower.processor
        sources = np.full(len(tree.tokens), -1)
        for span in tree.images:
            is_image_token = tree.tokens[span.start : span.stop] == model.image_token
            sources[span.start : span.stop][is_image_token] = self.rows[span.image]
        positions = None
        if model.family.default_rope_sections:
            positions = np.zeros((len(tree.tokens), 3), np.int64)
            by_start = {span.start: span for span in tree.images}
            is_start = np.isin(np.arange(len(tree.tokens)), list(by_start))
            for segment in tree.segments:
                path = segment.path
                spans = [by_start[path[at]].moved(int(at - path[at])) for at in np.flatnonzero(is_start[path])]
                positions[path] = three_axis_positions(len(path), spans, processor)
        runs = image_token_runs(tree.tokens, tree.images, model.image_token) if model.family.bidirectional else []
        return MicrobatchImages(self.features, sources, positions, runs)

    def backward(self, is_duplicate: bool) -> None:
        """Run the tower's backward pass on this rank's images, if the tower learns.

        `is_duplicate` says that another rank has computed the same gradients for the same tokens.
        """
        if (gradient := self.features.gradient) is None:
            return
        _sum_over_replica(gradient.zero_() if is_duplicate else gradient)

        def propagate(features: dict[Image, Tensor]) -> None:
            gradients = [self._part(gradient, image).to(each.dtype) for image, each in features.items()]
            torch.autograd.backward(list(features.values()), gradients)

        if self.with_graph:
            propagate(self.with_graph)
        with ranks.failing_together(), torch.enable_grad():
            for batch in self.tower.compute_batches(self.without_graph):
                propagate(batch)

    def _part(self, tensor: Tensor, image: Image) -> Tensor:
        return tensor[self.rows[image].start : self.rows[image].stop]

    def _feature_rows(self) -> dict[Image, range]:
        """Return each image's rows in the pass's features, after checking that its spans have as many image tokens."""
        processor = self.tower.processor
        for tree in self.trees:
            for span in tree.images:
                if mismatch := processor.span_mismatch(tree.tokens, span):
                    raise UserError(
                        f"the processor in {processor.folder} gives an image of {span.image.size[0]} x "
                        f"{span.image.size[1]} pixels {mismatch}"
                    )
        images = _distinct_images(self.trees)
        starts = list(accumulate((processor.layout(image).tokens for image in images), initial=0))
        return {image: range(starts[index], starts[index + 1]) for index, image in enumerate(images)}


def _distinct_images(trees: Sequence[PrefixTree]) -> list[Image]:
    """Return the images from large to small, so that taking them in turn balances the ranks' work."""
    tokens = {span.image: span.stop - span.start for tree in trees for span in tree.images}
    return sorted(tokens, key=lambda image: -tokens[image])


def _replica_groups() -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """Return the two groups that together span a replica: the ranks of one pipeline stage, and the pipeline."""
    return parallel_state.get_tensor_and_context_parallel_group(), parallel_state.get_pipeline_model_parallel_group()


def _sum_over_replica(tensor: Tensor) -> None:
    for group in _replica_groups():
        if group.size() > 1 and tensor.numel():
            dist.all_reduce(tensor, group=group)
