# Two rounds of DPO toward cheerful reviews. The prompts are model-written.
method: iterative_dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
rewards: {source: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
data: {train: recipes/reviews.jsonl, eval: recipes/reviews_held_out.jsonl}
rollout: {samples: 4, max_new_tokens: 16, temperature: 0.8, eval: {passing: 0.5}}
train: {batch_size: 16}
optim: {lr: 1e-5}
iterative_dpo: {rounds: 2, pairing: max_min}
checkpoint: {keep: 0}
