"""The Llama 4 text decoder: mathematics only.

Shape suffixes: B batch, T time, N tokens, D width, H heads, G key/value heads, C head width,
F hidden width, E experts, K chosen experts, V vocabulary.
"""
