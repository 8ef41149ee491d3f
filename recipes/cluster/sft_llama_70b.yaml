# megalign submit recipes/cluster/sft_llama_70b.yaml --nodes 8 output=runs/sft-70b
# For nodes of 8 GPUs of 80 GiB. Untested: the layout is an estimate of `megalign plan`. The model is gated.
method: sft
model: meta-llama/Llama-3.1-70B-Instruct
data: {train: "trl-lib/Capybara:train", eval: 0.01, max_length: 4096}
train: {batch_size: 256, eval_every: 20}
optim: {lr: 5e-6, schedule: cosine, warmup_ratio: 0.03}
parallel: {tp: 4, pp: 8, vpp: 2}
