# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: 10
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: run
  enable_autolog_hparams: true
  model_registry: null
model:
  name: model
  lr: 0.02
  combiner: sum
  max_tasks: 4
  schedule: linear
  warmup_steps: null
  final_lr_share: 0.0
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  clip_norm: 1.0
  dropout: false
  activation_checkpointing: false
  fused_head: true
  compile: null
  lora_rank: null
  lora_alpha: null
  lora_targets: null
  from_scratch: false
  revision: null
  trust_remote_code: false
  allow_pickle: false
data:
  domains:
  - path: law.jsonl
    steps: 8
  - path: code.jsonl
    steps: 4
  watch:
  - news.jsonl
  seq_len: 24
  batch_size: 7
  micro_batch_size: null
  eval_share: 0.05
  eval_tokens: 262144
  cache_dir: null
replay:
  strategy: auto
  fraction: 0.4
  capacity: 4
  budget: null
  base_data: null
  protect_base: null
  predictions: null
  weight: null
  coupled_head: null
  shield: null
  regulate: null
  options: null
  candidates: null
  looks: null
  look_decay: 1.0
  sensitivity: adam
evaluation:
  every_steps: null
  lca_steps: 2
  tasks: null
  task_folder: null
  task_limit: null
  models: null
  report: false
  passages: 6
  score_cache: null
exposure:
  canaries: 1
  repeats: 8
checkpoint:
  every_steps: null
  every_minutes: 15.0
  keep: 2
ckpt_path: null
