"""Each kernel against every sample attending on its own."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megalign import Sample
from megalign.bridge import attention_kernels
from megalign.bridge.attention import Piece, Scoring, TreeAttention
from megalign.bridge.attention_kernels import Flash, HostFlash, Tiled
from megalign.engine.tree import build_tree
from megalign.platform.device import CUDA, device, has_flash_attention

HEADS, GROUPS, WIDTH, VALUE_WIDTH, SCALE = 6, 2, 16, 8, 0.2


def prompt_with_answers(prompt=150, answers=(1, 70, 5, 9, 30), share=True):
    rows = [np.concatenate([np.zeros(prompt), np.full(length, n + 1)]) for n, length in enumerate(answers)]
    return build_tree([Sample(row, np.zeros(len(row))) for row in [*rows, np.full(20, 9)]], share, 8)


def sdpa(q, k, v, window, scale=SCALE):
    """The last len(q) tokens of a sequence attend to it."""
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = (behind >= 0) & (behind < (window or len(k)))
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


def inputs(tree):
    torch.manual_seed(0)
    return [
        torch.randn(len(tree.tokens), *shape, requires_grad=True)
        for shape in [(HEADS, WIDTH), (GROUPS, WIDTH), (GROUPS, VALUE_WIDTH)]
    ]


def attend(kernel, tree, window, q, k, v):
    pieces = [Piece.of(part) for part in kernel.split(tree.segments)]
    return TreeAttention.apply(q, k, v, None, kernel, pieces, Scoring(SCALE, window), None)


def assert_matches_sdpa(kernel, tree, window, like, tolerance):
    q, k, v = tensors = inputs(tree)
    wanted = torch.cat([sdpa(q[s.path], k[s.path], v[s.path], window)[s.shared :] for s in tree.segments])
    found = attend(kernel, tree, window, *(tensor.to(like) for tensor in tensors)).float().cpu()
    grad = torch.randn_like(wanted)
    results = [(out, *torch.autograd.grad(out, tensors, grad)) for out in (found, wanted)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


every_mask = pytest.mark.parametrize(("window", "share"), [(None, True), (1, True), (40, True), (40, False)])


@every_mask
def test_tiles_match_sdpa(window, share, monkeypatch):
    monkeypatch.setattr(attention_kernels, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(attention_kernels, "MIN_TILE", 64)
    assert_matches_sdpa(Tiled(), prompt_with_answers(share=share), window, torch.empty(0, device=device()), 1e-5)


@every_mask
@pytest.mark.skipif(CUDA, reason="it is for the CPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-1)])
@pytest.mark.parametrize(("prompt", "tile"), [(150, 64), (800, 700)])
def test_the_cpus_flash_attention_matches_sdpa(window, share, dtype, tolerance, prompt, tile, monkeypatch):
    """The operator takes 512 keys at a time, and a window can hide all of those from a query."""
    monkeypatch.setattr(attention_kernels, "HOST_TILE", tile)
    tree = prompt_with_answers(prompt, share=share)
    assert_matches_sdpa(HostFlash(), tree, window, torch.empty(0, dtype=dtype), tolerance)


@every_mask
@pytest.mark.skipif(not has_flash_attention(torch.bfloat16, WIDTH), reason="needs an Ampere or later GPU")
def test_flash_attention_matches_sdpa(window, share):
    like = torch.empty(0, dtype=torch.bfloat16, device=device())
    assert_matches_sdpa(Flash(), prompt_with_answers(share=share), window, like, 1e-1)


@pytest.fixture
def flash_operators_on_cpu():
    """The two CUDA operators as documented, so that the dispatcher checks our arguments and pieces without a GPU."""

    def varlen(q, k, v, query_bounds, key_bounds, most_queries, most_keys, dropout, causal, left, right, scale):
        assert q.shape[-1] == v.shape[-1]
        assert (query_bounds.dtype, dropout, causal, right) == (torch.int32, 0, True, 0)
        assert (query_bounds.diff().max(), key_bounds.diff().max()) == (most_queries, most_keys)
        spans = zip(pairwise(query_bounds), pairwise(key_bounds), strict=True)
        return torch.cat([sdpa(q[a:b], k[c:d], v[c:d], left + 1, scale) for (a, b), (c, d) in spans])

    def forward(*arguments, window_size_left, window_size_right, scale):
        out = varlen(*arguments[:9], window_size_left, window_size_right, scale)
        return out, torch.tensor(1.0), torch.tensor(2.0), torch.tensor(3.0), torch.empty(0)

    def backward(grad, q, k, v, out, logsumexp, *arguments, window_size_left, window_size_right, scale):
        *arguments, rng_state, unused = arguments
        assert (logsumexp, rng_state, unused) == (1, 2, 3)
        again, pull = torch.func.vjp(
            lambda *qkv: varlen(*qkv, *arguments, window_size_left, window_size_right, scale), q, k, v
        )
        torch.testing.assert_close(out, again)
        return pull(grad)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@every_mask
@pytest.mark.usefixtures("flash_operators_on_cpu")
def test_the_pieces_given_to_flash_attention_describe_the_tree(window, share):
    assert_matches_sdpa(Flash(), prompt_with_answers(share=share), window, torch.empty(0), 1e-5)


def test_gathered_keys_come_in_bounded_pieces_and_none_is_saved():
    tree = prompt_with_answers(prompt=400, answers=[3] * 16)
    pieces = Flash().split(tree.segments)
    assert max(sum(len(segment.path) for segment in piece) for piece in pieces) <= 2 * len(tree.tokens)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
        attend(Tiled(), tree, None, *inputs(tree))
    assert sum(tensor.numel() for tensor in saved) == len(tree.tokens) * (HEADS + GROUPS) * (WIDTH + VALUE_WIDTH)
