"""The operations that decide speed, each a plain reference beside its fast versions."""
