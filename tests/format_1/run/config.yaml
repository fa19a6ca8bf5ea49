# Resolved and written by `llm train`.
out: run
seed: 0
init_from: null
model:
  dim: 8
  num_layers: 2
  num_heads: 2
  num_kv_heads: 1
  head_dim: 4
  ffn_dim: 16
  expert_dim: 8
  num_experts: 3
  top_k: 2
  moe_every: 2
  nope_every: 2
  attention_chunk: 8
  qk_norm: true
  temperature_floor: 5
  temperature_scale: 0.3
  rope_theta: 1000.0
  rope_scaling:
    factor: 4.0
    low_freq_factor: 1.0
    high_freq_factor: 3.0
    original_context: 64
  norm_eps: 0.0001
  tie_embeddings: false
  vocab_size: 280
data:
  path: shards
  seq_len: 37
  mask_documents: false
train:
  steps: 8
  tokens: null
  minutes: null
  max_passes: null
  stop_at_step: 6
  batch_size: 6
  micro_batch_size: 6
  precision: fp32
  recompute: none
  compile: false
optim:
  name: muon
  lr: 0.0636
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
  offload: false
checkpoint:
  every: null
  minutes: 15.0
  keep: 3
eval:
  every: 22
  tokens: 500
log:
  wandb: null
