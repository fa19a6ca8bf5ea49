# The text decoder of Llama 4 Maverick 17B-128E.
model:
  dim: 5120
  num_layers: 48
  num_heads: 40
  num_kv_heads: 8
  ffn_dim: 16384
  expert_dim: 8192
  num_experts: 128
  moe_every: 2
  qk_norm: false
  vocab_size: 202048
data:
  seq_len: 8192
  mask_documents: true
parallel:
  expert: max
