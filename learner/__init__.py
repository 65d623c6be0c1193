"""The update engine, and one file for each algorithm."""
