"""Expected values, from plain transformers and the papers' formulas. No code of megalign's computes any of them."""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

LR, WEIGHT_DECAY, CLIP, BETA = 1e-3, 0.1, 0.5, 0.1


def load(folder):
    assert "megatron" not in sys.modules, "Megatron belongs in ranks of its own: this process has to stay unpatched"
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def logprobs(model, sample):
    tokens = torch.tensor(sample.tokens).long()
    every = -F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
    return every[torch.tensor(sample.mask[1:])]


def sft_loss(model, frozen, groups):
    return -torch.cat([logprobs(model, sample) for (sample,) in groups]).mean()


def dpo_loss(model, frozen, groups):
    ratios = [[(logprobs(model, sample) - logprobs(frozen, sample)).sum() for sample in pair] for pair in groups]
    return -F.logsigmoid(BETA * torch.stack([chosen - rejected for chosen, rejected in ratios])).mean()


def train(folder, method, steps, frozen=None, rates=None):
    model, frozen = load(folder), load(frozen or folder).requires_grad_(False)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    parts = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(parts)
    result = {"losses": [], "norms": []}
    for groups, rate in zip(steps, rates or [LR] * len(steps), strict=True):
        optimizer.zero_grad()
        loss = {"sft": sft_loss, "dpo": dpo_loss}[method](model, frozen, groups)
        loss.backward()
        result.setdefault("gradients", {name: p.grad.numpy().copy() for name, p in model.named_parameters()})
        result["losses"].append(loss.item())
        result["norms"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        for part in optimizer.param_groups:
            part["lr"] = rate
        optimizer.step()
    return result | {"weights": {name: p.detach().numpy() for name, p in model.named_parameters()}}
