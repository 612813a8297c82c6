# A run small enough to repeat on two cores, for comparing ways to choose replayed rows.
# Add two domains: --data.domains '[{path: first.jsonl, steps: 60}, {path: second.jsonl, steps: 60}]'
model:
  name: EleutherAI/pythia-14m
  lr: 1.0e-4
data:
  seq_len: 64
  batch_size: 16
  eval_tokens: 16384
replay:
  strategy: goldilocks
  candidates: 320 # all the rows that 60 steps have trained on by the first of three looks
  looks: 3
  capacity: 64
evaluation:
  every_steps: 0
  lca_steps: 0
  report: false
