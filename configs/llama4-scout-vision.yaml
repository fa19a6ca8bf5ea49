# Llama 4 Scout 17B-16E with its image encoder.
model:
  dim: 5120
  num_layers: 48
  num_heads: 40
  num_kv_heads: 8
  ffn_dim: 16384
  expert_dim: 8192
  num_experts: 16
  rope_scaling: {factor: 16}
  vocab_size: 202048
  vision: {dim: 1408, num_layers: 34, num_heads: 16}
data:
  seq_len: 8192
  mask_documents: true
parallel:
  expert: max
