# Trains every parameter of Qwen2.5-Omni's Thinker on search episodes, with the optimiser's state on the host.
# The learning rates and the batch are starting points, not published values.
name: search
store: store
model:
  path: Qwen/Qwen2.5-Omni-3B
  processor: {min_pixels: 3136, max_pixels: 65536}
  freeze: []
data:
  train: [{path: train.jsonl}]
  eval: [{path: test.jsonl}]
  audio_seconds: 10
  max_length: 4096
objective: {kind: sft}
train:
  epochs: 1
  batch_size: 32
  optimizer: host_adamw
  betas: [0.9, 0.999]
  weight_decay: 0.01
  lr: 1.0e-5
  group_lr: {vision: 2.0e-6, audio: 2.0e-6, projector: 2.0e-6}
  activation_checkpointing: true
evaluate:
  max_new_tokens: 32
  gate: {metric: valid_action_rate, min: 0.95}
