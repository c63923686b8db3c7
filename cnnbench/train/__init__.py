"""Training: batches, steps, checkpoints, and whole jobs of several networks and seeds."""
