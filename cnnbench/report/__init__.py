"""Turns profiles into documents, and documents into each output format. Nothing here imports torch."""
