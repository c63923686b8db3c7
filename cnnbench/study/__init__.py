"""`cnnbench model`: where a network convolves, what other filters do there, and what that does to the whole."""
