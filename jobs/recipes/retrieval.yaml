# Finds the picture for a caption. The files have the columns `caption` and `image`.
name: emoji
store: store
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
  lora: {rank: 16, alpha: 32}
data:
  train:
    - {path: train.parquet, columns: {query: caption, target: image}}
  eval:
    - {path: test.parquet, columns: {query: caption, target: image}}
objective: {kind: contrastive}
train: {epochs: 3, batch_size: 32}
