# A small mixture of experts that trains on a CPU in minutes.
model:
  dim: 128
  num_layers: 4
  num_heads: 4
  num_kv_heads: 2
  num_experts: 4
data:
  seq_len: 256
