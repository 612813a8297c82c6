# A 7B model, with its weights, gradients and optimizer sharded over all devices by FSDP2.
model:
  name: Qwen/Qwen2.5-7B
  schedule: wsd
  activation_checkpointing: true
data:
  seq_len: 4096
  batch_size: 256
  micro_batch_size: 2
trainer:
  devices: 8
  strategy: fsdp2
