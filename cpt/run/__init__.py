"""A run's folder: who may write it, what it records, and its checkpoints."""
