"""Muon, AdamW and their schedule."""
