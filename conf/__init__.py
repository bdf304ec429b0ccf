"""Hydra values: defaults in config.yaml, presets in one folder a group."""
