# PPO toward cheerful reviews. The prompts are model-written.
method: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
rewards: {source: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
data: {train: recipes/reviews.jsonl, eval: recipes/reviews_held_out.jsonl}
rollout: {samples: 4, max_new_tokens: 16, temperature: 0.8, eval: {passing: 0.5}}
train: {steps: 18, batch_size: 8, eval_every: 6}
optim: {lr: 3e-5}
ppo: {kl: 0.02, critic_warmup: 2, critic: {layers: 10, optim: {lr: 1e-4}}}
checkpoint: {keep: 0}
