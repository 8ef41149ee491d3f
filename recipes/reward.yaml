# A Bradley-Terry reward model on 48 model-written pairs: see docs/offline.md.
method: reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: recipes/dates.jsonl, eval: 0.25}
train: {batch_size: 4}
optim: {lr: 2e-5}
reward: {centring: 0.01}
