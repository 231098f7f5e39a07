# Visual-OPSD's offline loss and optimiser for ThinkMorph-7B, training every parameter on eight GPUs.
# The paper fills 10,240 tokens on each GPU. A step here counts rows, so batch_size is our estimate of that.
name: thinkmorph-offline
store: store
model:
  path: ThinkMorph/ThinkMorph-7B
  processor: {max_size: 980, min_size: 378, max_pixels: 2007040}
  freeze: []
  dtype: bfloat16
data:
  train: [{path: ThinkMorph/*/data/*train*.parquet}]
objective: {kind: distill, tail: drop, top_k: 256, temperature: 2, kd_weight: 0.5}
train:
  steps: 8000
  batch_size: 32
  micro_batch_tokens: 10240
  lr: 1.0e-5
  min_lr: 1.0e-7
  warmup_steps: 200
  eps: 1.0e-15
  seed: 4396
  activation_checkpointing: true
cluster: {gpus_per_node: 8}
