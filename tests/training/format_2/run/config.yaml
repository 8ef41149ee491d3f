method: ppo
model: start
output: run
reference: null
seed: 0
precision: fp32
trust_remote_code: false
data:
  train: null
  prompts:
  - Hello
  - Good day
  eval: null
  format: null
  max_length: null
  overlong: drop
  shuffle: true
  template_kwargs: {}
train:
  steps: 2
  epochs: 1.0
  batch_size: 32
  microbatch_tokens: 4096
  share_prefixes: true
  recompute: false
  eval_every: null
  skip_non_finite: 0
  time_limit: null
optim:
  lr: 0.001
  weight_decay: 0.0
  clip: 1.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  offload: false
  schedule: constant
  min_lr: 0.0
  warmup_steps: null
  warmup_ratio: 0.0
parallel:
  tp: 2
  pp: 1
  vpp: 1
  cp: 1
  ep: 1
  dp: 1
  sequence: true
  overlap: true
checkpoint:
  every: null
  keep: 2
  best: null
  start_from: null
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: []
  full: []
moe:
  aux_loss: 0.0
kernels:
  transformer_engine: auto
  apex: auto
rollout:
  samples: 4
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  engine: hf
  batch_size: 256
  truncated: keep
  truncation_penalty: 1.0
  max_gap: null
  save_every: 1
  eval:
    samples: null
    max_new_tokens: null
    temperature: null
    top_p: null
    passing: 1.0
    sets: {}
rewards:
- source: reward.py:length
  name: null
  weight: 1.0
  label: null
  reads: null
  column: null
  timeout: 120.0
  workers: 1
  on_error: stop
ppo:
  kl: 0.0
  entropy: 0.0
  clip_low: 0.2
  clip_high: null
  ratio: token
  denominator: dapo
  importance_cap: 2.0
  minibatches: 1
  epochs: 1
  gamma: 1.0
  lam: 0.95
  whiten: true
  critic_warmup: 1
  critic:
    model: null
    layers: null
    clip: 0.2
    optim:
      lr: 0.1
      weight_decay: 0.0
      clip: 1.0
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      offload: false
      schedule: constant
      min_lr: 0.0
      warmup_steps: null
      warmup_ratio: 0.0
versions:
  megalign: 0.1.0
  torch: 2.11.0
  transformers: 5.23.0
  megatron-core: 0.21.0
  megatron-bridge: 0.8.0
  nvidia-modelopt: 0.49.0
