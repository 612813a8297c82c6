# A model of up to about 1.5B parameters on one 80 GB GPU: 65,536 tokens a step.
model:
  name: Qwen/Qwen2.5-0.5B
data:
  seq_len: 2048
  batch_size: 32
trainer:
  devices: 1
