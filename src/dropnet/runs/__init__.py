"""Sets a run up, has the trainer fit it, and finishes its folder."""
