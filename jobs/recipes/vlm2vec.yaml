# VLM2Vec's batch and schedule, with IDMR's adapters, on two of MMEB's data sets. Add a source for each of the others.
name: vlm2vec
store: s3://bucket/stillhouse
model:
  path: Qwen/Qwen2-VL-7B-Instruct
  lora: {rank: 8, alpha: 64, dropout: 0.1}
data:
  train:
    - {path: s3://bucket/mmeb-train/N24News, media_root: s3://bucket/mmeb-train}
    - {path: s3://bucket/mmeb-train/CIRR, media_root: s3://bucket/mmeb-train}
  eval:
    - {path: s3://bucket/mmeb-eval/N24News, media_root: s3://bucket/mmeb-eval/images}
    - {path: s3://bucket/mmeb-eval/CIRR, media_root: s3://bucket/mmeb-eval/images}
objective: {kind: contrastive, temperature: 0.02, query_chunk: 4, target_chunk: 4}
train: {steps: 2000, batch_size: 1024, lr: 2.0e-5, schedule: linear, warmup_steps: 200}
cluster: {gpus_per_node: 8}
