"""Build and step environments, choose actions, cut segments and evaluate policies."""
