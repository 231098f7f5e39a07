# Visual-OPSD's on-policy settings for ThinkMorph-7B, training every parameter on eight GPUs. The wording is ours.
name: thinkmorph-on-policy
store: store
model:
  path: ThinkMorph/ThinkMorph-7B
  processor: {max_size: 980, min_size: 378, max_pixels: 2007040}
  freeze: []
  dtype: bfloat16
data:
  train:
    - path: ThinkMorph/*/data/*train*.parquet
      system: >-
        Reason step by step inside <think> and </think>. To think visually, write <image_start>.
        Give the result inside <answer> and </answer>.
  max_length: 10240
objective:
  kind: on_policy
  teacher: ema
  ema_decay: 0.995
  beta: 0.5
  temperature: 1
  top_k: 256
  clip: 0.05
  max_new_tokens: 1024
  intro: "\nThe following pictures are privileged hints. Use them without mentioning them.\n"
  transition: "\nNow reason step by step on your own."
train:
  steps: 1000
  batch_size: 16
  lr: 1.0e-5
  min_lr: 1.0e-7
  warmup_steps: 200
  eps: 1.0e-15
  activation_checkpointing: true
cluster: {gpus_per_node: 8}
