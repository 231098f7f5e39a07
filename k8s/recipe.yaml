# Edit this, then run `make k8s` to render driver.yaml and jobs/ from it.
name: charts-{inputs}
store: s3://stillhouse/store
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
  lora: {rank: 16, alpha: 32}
  dtype: bfloat16
data:
  train: s3://stillhouse/data/train
  eval: s3://stillhouse/data/eval
objective: {kind: distill}
train: {epochs: 3, batch_size: 64}
evaluate:
  max_new_tokens: 32
  gate: {metric: accuracy, min: 0.6}
  promote_to: charts
cluster:
  images: images.env
  secret: stillhouse
  nodes: 2
  gpus_per_node: 1
  jobs:
    evaluate: {nodes: 1}
