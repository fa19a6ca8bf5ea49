"""The run's settings: schema, loading and cross-field rules."""
