# A reward model that checks answers with the calendar tool, on 48 model-written pairs: see docs/tools.md.
method: tool_reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: recipes/dates.jsonl, eval: 0.1}
train: {batch_size: 4}
optim: {lr: 2e-4, schedule: linear, warmup_steps: 3}
tool_reward: {tools: [calendar], rationale: false, learn_observations: false, trace_tokens: 64}
