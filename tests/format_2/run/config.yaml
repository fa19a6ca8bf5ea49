# Resolved and written by `llm train`.
out: run
seed: 0
init_from: null
cooldown_from: null
model:
  dim: 8
  num_layers: 1
  num_heads: 2
  num_kv_heads: 1
  head_dim: 4
  ffn_dim: 8
  expert_dim: 32
  num_experts: 0
  top_k: 1
  moe_every: 1
  nope_every: 4
  attention_chunk: 8192
  qk_norm: true
  temperature_floor: 8192
  temperature_scale: 0.1
  rope_theta: 500000.0
  rope_scaling: null
  norm_eps: 1.0e-05
  tie_embeddings: false
  vocab_size: 280
  vision:
    dim: 8
    num_layers: 1
    num_heads: 1
    adapter_dim: 8
    tile_size: 8
    patch_size: 2
    max_tiles: 2
    rope_theta: 10000.0
    frozen: false
data:
  path: shards
  sources: []
  stages: []
  seq_len: 96
  mask_documents: false
  image_share: 0.163
train:
  steps: 6
  tokens: null
  minutes: null
  max_passes: null
  stop_at_step: 3
  batch_size: 2
  micro_batch_size: 2
  precision: fp32
  recompute: none
  compile: false
optim:
  name: adamw
  lr: 0.0265
  weight_decay: 0.3
  schedule: wsd
  warmup_steps: 0
  decay_fraction: 0.5
  clip: 1.0
  expert_every: 1
  balance_weight: 0.01
parallel:
  engine: fsdp
  replicate: 1
  tensor: 1
  expert: 1
  context: 1
  pipeline: 1
  interleave: 1
  offload: false
  timeout_minutes: 10.0
checkpoint:
  every: null
  minutes: 15.0
  keep: 3
  best: true
  mirror: null
eval:
  every: 6826
  tokens: 131072
  patience: null
  tasks: []
  task_items: 500
guard:
  patience: 10
  rollbacks: 3
log:
  wandb: null
  tensorboard: false
  every: 10
  sample_tokens: 0
plan:
  tokens_per_s: null
  memory_gib: null
  loss: null
