"""Races against other libraries. Start with `python -m benchmarks.race --help`."""
