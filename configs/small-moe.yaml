# The same active size as `small`, with 16 experts.
model:
  dim: 768
  num_layers: 12
  num_experts: 16
data:
  seq_len: 2048
