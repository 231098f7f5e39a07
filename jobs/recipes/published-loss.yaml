# Visual-OPSD's offline loss and optimiser, on ThinkMorph's rows, training every parameter.
name: thinkmorph-published
store: store
model:
  path: HuggingFaceTB/SmolVLM-500M-Instruct
  freeze: []
data:
  train: [{path: ThinkMorph/*/data/*train*.parquet}]
objective: {kind: distill, tail: drop, top_k: 256, temperature: 2}
train:
  steps: 8000
  lr: 1.0e-5
  min_lr: 1.0e-7
  warmup_steps: 200
  eps: 1.0e-15
  seed: 4396
  activation_checkpointing: true
