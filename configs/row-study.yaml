# A run small enough to repeat on two cores, for comparing ways to choose replayed rows.
# Add two domains: --data.domains '[{path: first.jsonl, steps: 30}, {path: second.jsonl, steps: 30}]'
model:
  name: EleutherAI/pythia-14m
  lr: 1.0e-4
data:
  seq_len: 32
  batch_size: 16
  eval_tokens: 4096
replay:
  strategy: goldilocks
  candidates: 160 # all the rows that 30 steps have trained on by the first of three looks
  looks: 3
  capacity: 32
evaluation:
  every_steps: 0
  lca_steps: 0
  report: false
trainer:
  enable_checkpointing: false
