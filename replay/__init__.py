"""Buffers between the actors and the learner. Nothing here loads torch."""
