"""From a corpus to a tokenizer and shards."""
