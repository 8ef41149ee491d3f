# Teach a small chat model to answer briefly, like a pirate. The sample rows are model-written.
method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: recipes/demo.jsonl
train:
  steps: 10
  batch_size: 4
optim:
  lr: 2e-4
  schedule: linear
checkpoint:
  keep: 0
