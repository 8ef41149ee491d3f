# SFT with LoRA on the demo's 20 model-written rows, a fifth of them held out: see docs/offline.md.
method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: recipes/demo.jsonl, eval: 0.2}
train: {batch_size: 4, epochs: 2}
optim: {lr: 1e-3}
lora: {rank: 8}
