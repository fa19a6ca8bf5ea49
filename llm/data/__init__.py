"""What training reads: the tokenizer, the shard format, the sample order and batches."""
