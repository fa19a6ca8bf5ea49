"""Arithmetic about runs that have not happened yet: counts, laws, memory, sizes and defaults."""
