# A small model that learns to caption 28 x 28 pictures on a CPU in minutes.
model:
  dim: 128
  num_layers: 2
  num_heads: 2
  num_kv_heads: 1
  num_experts: 4
  vision: {dim: 64, num_layers: 2, num_heads: 2, tile_size: 28, patch_size: 7, max_tiles: 1}
data:
  seq_len: 256
  mask_documents: true
