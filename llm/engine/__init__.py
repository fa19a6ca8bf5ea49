"""An engine turns micro-batches into one optimizer step."""
