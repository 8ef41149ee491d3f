"""What a GPU compiles, traced here: each chain is one graph, made once for all lengths, with the eager results."""

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from megalign.engine.head import Softmax, chunk_gradient, with_chunk
from tests.ranks import on_ranks


def chains():
    from megalign.bridge.plan import turned

    def rope(tokens):
        heads = torch.randn(tokens, 4, 16, requires_grad=True)
        return heads, torch.randn(tokens, 1, 16), torch.randn(tokens, 1, 16), False

    def head(tokens, *grads):
        found, products, targets = (
            torch.rand(3, tokens, 1),
            torch.randn(tokens, 512 + tokens),
            torch.randint(900, (tokens, 1)),
        )
        softmax = Softmax(1000, None, 0.7, entropy=True)
        return (products, targets, *grads, found, softmax) if grads else (found, products, targets, softmax)

    return {turned: rope, with_chunk: head, chunk_gradient: lambda tokens: head(tokens, torch.randn(2, tokens, 1))}


def graphs_over_lengths():
    counts = []
    for function, arguments in chains().items():
        eager, counter = getattr(function, "__wrapped__", function), CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(eager, backend=counter, dynamic=True, fullgraph=True)
        for tokens in (37, 50, 411):
            results = []
            for each in (compiled, eager):
                torch.manual_seed(tokens)
                results.append(each(*arguments(tokens)))
            torch.testing.assert_close(*results)
        counts.append(counter.frame_count)
    return counts


def test_no_chain_is_compiled_again_for_another_length():
    assert on_ranks({}, graphs_over_lengths) == [[1, 1, 1]]
