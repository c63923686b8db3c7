"""The papers' printed figures against recomputed ones."""
