# Measure the accuracy of greedy answers on held-out pictures, before and after sft.yaml:
#   megalign eval examples/pictures/eval.yaml output=evals/before
#   megalign eval examples/pictures/eval.yaml output=evals/after model=runs/counting/model
method: grpo
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: {eval: runs/pictures/held_out.jsonl, max_image_tokens: 64}
rewards: examples/pictures/accuracy.py:is_right
rollout: {samples: 1, temperature: 0, max_new_tokens: 16}
