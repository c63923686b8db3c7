"""The papers' figures, drawn from real layers and checkpoints."""
