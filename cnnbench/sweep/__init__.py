"""`cnnbench sweep`: from options or a file of shapes to cases, each measured in a process of its own."""
