# Distil a larger model of the same family, on the answers of the demo: see docs/offline.md.
method: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: recipes/demo.jsonl, eval: 0.2}
train: {batch_size: 4}
distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct, kl: forward}
