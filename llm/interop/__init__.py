"""The model under other libraries' names."""
