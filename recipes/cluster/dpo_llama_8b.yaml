# megalign submit recipes/cluster/dpo_llama_8b.yaml --nodes 2 output=runs/dpo-8b
# For nodes of 8 GPUs of 80 GiB. Untested: the layout is an estimate of `megalign plan`. The model is gated.
method: dpo
model: meta-llama/Llama-3.1-8B-Instruct
data: {train: "trl-lib/ultrafeedback_binarized:train", eval: 0.01, max_length: 2048}
train: {batch_size: 128, eval_every: 100}
optim: {lr: 5e-7, schedule: linear, warmup_ratio: 0.1}
parallel: {pp: 2, vpp: 2}
dpo: {beta: 0.1}
