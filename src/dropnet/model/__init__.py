"""What a model folder holds: its spec, its thresholds and its weights."""
