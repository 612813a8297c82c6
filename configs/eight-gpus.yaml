# DDP over one machine's GPUs: 524,288 tokens a step.
model:
  name: Qwen/Qwen2.5-1.5B
  schedule: wsd
data:
  seq_len: 2048
  batch_size: 256
trainer:
  devices: 8
  strategy: ddp
