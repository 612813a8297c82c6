data:
  batch_size: 7
  domains:
  - path: law.jsonl
    steps: 8
  - path: code.jsonl
    steps: 4
  seq_len: 24
  watch:
  - news.jsonl
evaluation:
  lca_steps: 2
  report: false
exposure:
  canaries: 1
model:
  lr: 0.02
  name: model
replay:
  capacity: 4
  fraction: 0.4
  strategy: auto
trainer:
  devices: 1
  enable_progress_bar: false
  logger: false
  precision: 32-true
