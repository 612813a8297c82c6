# A small model on a CPU. Add your text: --data.domains '[first.jsonl, second/]'
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  seq_len: 256
  batch_size: 8
  eval_tokens: 16384
