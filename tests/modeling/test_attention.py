"""Each attention kernel is compared with SDPA on one whole sample at a time."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megalign import Sample
from megalign.data.sample import flatten_groups
from megalign.engine.tree import build_tree
from megalign.modeling.attention import flex, kernels
from megalign.modeling.attention.kernels import CpuFlashKernel, TiledKernel
from megalign.modeling.attention.segmented import ScoreParams, SegmentIndices, TreeAttention
from megalign.modeling.attention.varlen import CudnnAttention, FlashAttention
from megalign.modeling.context_parallel import local_segments, partition_tokens
from megalign.modeling.segments import split_at_bidirectional
from megalign.platform.device import CUDA, device
from megalign.platform.packages import has_cudnn_attention
from tests import strategies

HEADS, GROUPS, WIDTH, VALUE_WIDTH, SCALE = 6, 2, 16, 8, 0.2


def prompt_with_answers(prompt=150, answers=(1, 70, 5, 9, 30), share=True):
    rows = [np.concatenate([np.zeros(prompt), np.full(length, n + 1)]) for n, length in enumerate(answers)]
    return build_tree([Sample(row, np.zeros(len(row))) for row in [*rows, np.full(20, 9)]], share, 8)


def sdpa(q, k, v, window, scale=SCALE):
    """Attend causally, taking the queries to be the last `len(q)` tokens of the sequence."""
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = (distance >= 0) & (distance < (window or len(k)))
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def inputs(tree):
    torch.manual_seed(0)
    return [
        torch.randn(len(tree.tokens), *shape, requires_grad=True)
        for shape in [(HEADS, WIDTH), (GROUPS, WIDTH), (GROUPS, VALUE_WIDTH)]
    ]


def attend(kernel, tree, window, q, k, v):
    indices = [SegmentIndices.of(segment) for segment in tree.segments]
    return TreeAttention.apply(q, k, v, None, kernel, indices, ScoreParams(SCALE, window), None)


def assert_matches_sdpa(kernel, tree, window, like, tolerance):
    q, k, v = tensors = inputs(tree)
    expected = torch.cat([sdpa(q[s.path], k[s.path], v[s.path], window)[s.shared :] for s in tree.segments])
    actual = attend(kernel, tree, window, *(tensor.to(like) for tensor in tensors)).float().cpu()
    grad = torch.randn_like(expected)
    results = [(out, *torch.autograd.grad(out, tensors, grad)) for out in (actual, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


every_mask = pytest.mark.parametrize(("window", "share"), [(None, True), (1, True), (40, True), (40, False)])


@every_mask
def test_tiles_match_sdpa(window, share, monkeypatch):
    monkeypatch.setattr(kernels, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(kernels, "MIN_TILE", 64)
    assert_matches_sdpa(TiledKernel(), prompt_with_answers(share=share), window, torch.empty(0, device=device()), 1e-5)


@every_mask
@pytest.mark.skipif(CUDA, reason="it is for the CPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-1)])
@pytest.mark.parametrize(("prompt", "tile"), [(150, 64), (800, 700)])
def test_the_cpus_flash_attention_matches_sdpa(window, share, dtype, tolerance, prompt, tile, monkeypatch):
    """The operator takes 512 keys at a time, and a window can hide all of those from a query."""
    monkeypatch.setattr(kernels, "CPU_TILE", tile)
    tree = prompt_with_answers(prompt, share=share)
    assert_matches_sdpa(CpuFlashKernel(), tree, window, torch.empty(0, dtype=dtype), tolerance)


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
@pytest.mark.parametrize("width", [16, 64, 96, 128])
@pytest.mark.skipif(not CUDA, reason="it needs a real GPU")
def test_the_variable_length_kernels_match_sdpa(kernel, window, width):
    if kernel == "cudnn" and not (has_cudnn_attention() and torch.cuda.get_device_capability() >= (9, 0)):
        pytest.skip("it needs nvidia-cudnn-frontend and a Hopper GPU")
    segments = build_tree([Sample(np.full(n, n), np.zeros(n)) for n in (1, 2, 77, 300, 1100)], False, 128).segments
    torch.manual_seed(0)
    shapes = [(segments[-1].stop, heads, width) for heads in (HEADS, GROUPS, GROUPS)]
    q, k, v = tensors = [torch.randn(shape).bfloat16().float().requires_grad_() for shape in shapes]
    expected = torch.cat([sdpa(q[each.path], k[each.path], v[each.path], window) for each in segments])
    attention = CudnnAttention(segments) if kernel == "cudnn" else FlashAttention(kernel, segments)
    on_gpu = (each.to(device(), torch.bfloat16) for each in tensors)
    actual, grad = attention(*on_gpu, None, ScoreParams(SCALE, window)).float().cpu(), torch.randn_like(expected)
    results = [torch.cat([out, *torch.autograd.grad(out, tensors, grad)], 1) for out in (actual, expected)]
    assert (results[0] - results[1]).norm() < 1e-2 * results[1].norm()


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("kernel", [TiledKernel()] if CUDA else [TiledKernel(), CpuFlashKernel()])
def test_the_tokens_of_an_image_see_each_other_across_tiles_and_ranks(kernel, window, monkeypatch):
    for name, value in {"CHUNK_ELEMENTS": 1, "MIN_TILE": 4, "CPU_TILE": 4}.items():
        monkeypatch.setattr(kernels, name, value)
    tree = prompt_with_answers(prompt=62, answers=(1, 40, 5))
    runs, length = [range(3, 40), range(40, 50), range(63, 90)], len(tree.tokens)
    visible = torch.zeros(length, length, dtype=torch.bool)
    for segment in tree.segments:
        for depth in range(segment.shared, len(segment.path)):
            visible[query := segment.path[depth], segment.path[: depth + 1][-(window or 0) :]] = True
            visible[query, query : next((run.stop for run in runs if query in run), query)] = True
    q, k, v = tensors = inputs(tree)
    heads_first = (each.transpose(0, 1) for each in tensors)
    expected = F.scaled_dot_product_attention(*heads_first, visible, scale=SCALE, enable_gqa=True).transpose(0, 1)
    by_rank, parts = partition_tokens(tree.segments, 2), []
    for rank, own in enumerate(by_rank):
        segments = local_segments(split_at_bidirectional(tree.segments, runs), by_rank, rank)
        local = (each.to(device()) for each in (q[own], k[by_rank.ravel()], v[by_rank.ravel()]))
        indices = list(map(SegmentIndices.of, segments))
        parts.append(TreeAttention.apply(*local, None, kernel, indices, ScoreParams(SCALE, window), None).cpu())
    grad = torch.randn_like(expected)
    results = [(out, *torch.autograd.grad(out, tensors, grad)) for out in (torch.cat(parts), expected[by_rank.ravel()])]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@given(strategies.groups, st.sampled_from([1, 2, 3]), st.sampled_from([None, 1, 5]))
def test_the_mask_and_the_block_tables_of_flex_attention_show_each_query_its_path(groups, ranks, window):
    tree = build_tree(flatten_groups(groups), True, 8 * ranks)
    tokens_by_rank, expected = partition_tokens(tree.segments, ranks), np.zeros((len(tree.tokens),) * 2, bool)
    for segment in tree.segments:
        for depth in range(segment.shared, len(segment.path)):
            expected[segment.path[depth], segment.path[: depth + 1][-(window or 0) :]] = True
    for rank in range(ranks):
        with mock.patch.object(flex, "BLOCK", 2):
            mask = flex.tree_masks(tree.segments, tokens_by_rank, rank, [window])[window]
        first, end, query_positions, key_positions = (each.cpu().numpy() for each in mask[:4])
        queries = np.arange(tokens_by_rank.shape[1])[:, None]
        by_token = (first <= queries) & (queries < end) & (query_positions[:, None] - key_positions < (window or 999))
        for side, flip in [("kv", False), ("q", True)]:
            partly, wholly = (listed_blocks(mask.blocks, name, flip) for name in (side, f"full_{side}"))
            np.testing.assert_array_equal(
                wholly | (partly & by_token), expected[tokens_by_rank[rank]][:, tokens_by_rank.ravel()]
            )


def listed_blocks(blocks, name, flip):
    """Return, for each query and key, whether the table lists their block of 2 by 2."""
    counts, indices = (blocks[f"{name}_{part}"].cpu().numpy() for part in ("num_blocks", "indices"))
    dense = np.array([np.isin(np.arange(len(row)), row[:count]) for row, count in zip(indices, counts, strict=True)])
    return (dense.T if flip else dense).repeat(2, 0).repeat(2, 1)


def test_no_gathered_key_is_saved():
    tree = prompt_with_answers(prompt=400, answers=[3] * 16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        attend(TiledKernel(), tree, None, *(each.to(device()) for each in inputs(tree)))
    assert sum(tensor.numel() for tensor in saved) == len(tree.tokens) * (HEADS + GROUPS) * (WIDTH + VALUE_WIDTH)
