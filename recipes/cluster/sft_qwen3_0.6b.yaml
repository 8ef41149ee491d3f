# megalign submit recipes/cluster/sft_qwen3_0.6b.yaml --nodes 2 output=runs/sft-0.6b
# For nodes of 8 GPUs of 80 GiB. Untested: the layout is an estimate of `megalign plan`.
method: sft
model: Qwen/Qwen3-0.6B
data: {train: "trl-lib/Capybara:train", eval: 0.01, max_length: 4096, template_kwargs: {enable_thinking: false}}
train: {batch_size: 128, eval_every: 50}
optim: {lr: 2e-5, schedule: cosine, warmup_ratio: 0.03}
