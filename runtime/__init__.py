"""Run actors, buffer and learner together, on Ray or in one process."""
