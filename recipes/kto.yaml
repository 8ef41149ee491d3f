# KTO on 48 model-written pairs, each read as a desirable answer and an undesirable one: see docs/offline.md.
method: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: recipes/dates.jsonl, eval: 0.25}
train: {batch_size: 4}
optim: {lr: 5e-6}
kto: {beta: 0.1}
