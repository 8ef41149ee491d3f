# megalign submit recipes/cluster/grpo_qwen3_0.6b.yaml --nodes 2 output=runs/grpo-0.6b
# For nodes of 8 GPUs of 80 GiB. Untested: the layout is an estimate of `megalign plan`.
method: grpo
model: Qwen/Qwen3-0.6B
rewards: math
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  max_length: 512
  template_kwargs: {enable_thinking: false}
rollout: {samples: 8, max_new_tokens: 1024, batch_size: 64, eval: {samples: 1, temperature: 0}}
train: {batch_size: 128, epochs: 3, eval_every: 20}
optim: {lr: 1e-6}
