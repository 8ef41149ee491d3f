# DPO toward direct answers, on 16 model-written pairs: see docs/offline.md.
method: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: recipes/pairs.jsonl, eval: 0.25}
train: {batch_size: 4}
optim: {lr: 5e-6}
dpo: {beta: 0.1}
checkpoint: {best: eval/loss}
