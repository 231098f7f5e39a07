# Gives SmolVLM ears, and trains only their projector. The files have the columns `audio` and `text`.
name: digits
store: store
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  audio: {encoder: openai/whisper-tiny}
  freeze: [vision, audio, projector, language]
data:
  train:
    - {path: train.parquet, columns: {answer: text}, prompt: "Which digit?"}
  eval:
    - {path: test.parquet, columns: {answer: text}, prompt: "Which digit?"}
objective: {kind: sft}
train: {epochs: 5, batch_size: 8}
evaluate: {max_new_tokens: 4}
