"""Ranks and devices, and how the model is spread over them."""
