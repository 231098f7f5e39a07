# The teacher is the same model, shown a crop of the square that holds the answer.
name: demo
store: store
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
  lora: {rank: 16, alpha: 32}
data:
  train:
    - path: squares/train.jsonl
  eval:
    - path: squares/eval.jsonl
objective:
  kind: distill
  intro: "\nHere is a close-up of the square in question:\n"
  transition: "\nWhat number is in the close-up?"
# The loss sits on a plateau for about 100 steps before the rule is found, so the rate stays high.
train: {epochs: 7, batch_size: 4, lr: 5.0e-4, min_lr: 1.5e-4}
evaluate:
  max_new_tokens: 16
  examples: 12
