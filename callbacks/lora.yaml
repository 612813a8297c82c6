# Trains adapters only, and merges them into each export. It needs the extra `lora`.
model:
  lora_rank: 16
