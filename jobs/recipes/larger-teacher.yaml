# SmolVLM-500M teaches SmolVLM-256M, with data and results in a bucket. The rows need no hints.
name: charts-{inputs}
store: s3://bucket/stillhouse
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
  lora: {rank: 16, alpha: 32}
data:
  train: [{path: s3://bucket/charts/train.parquet}]
  eval: [{path: s3://bucket/charts/test.parquet}]
objective:
  kind: distill
  teacher: HuggingFaceTB/SmolVLM-500M-Instruct
train: {epochs: 1, batch_size: 8}
evaluate: {max_new_tokens: 32, numeric_tolerance: 0.05}
