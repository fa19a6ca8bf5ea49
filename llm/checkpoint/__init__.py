"""Checkpoints: logical FP32 tensors, a tokenizer and a manifest. Nothing in one is ever executed."""
