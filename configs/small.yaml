# A dense model of about GPT-2's size, for one GPU.
model:
  dim: 768
  num_layers: 12
data:
  seq_len: 2048
