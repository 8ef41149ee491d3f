# Teach a vision-language model to count, on a laptop. In the repository's root, run:
#   python examples/pictures/make_data.py runs/pictures
#   megalign train examples/pictures/sft.yaml output=runs/counting
method: sft
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: {train: runs/pictures/train.jsonl, max_image_tokens: 64}
train: {epochs: 1, batch_size: 8}
optim: {lr: 5e-5, schedule: linear}
checkpoint: {keep: 0}
