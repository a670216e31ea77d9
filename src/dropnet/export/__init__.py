"""From a run folder to a model folder, and from there to other forms."""
