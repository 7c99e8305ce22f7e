"""Recompute a booster's leaf values from the training data, to verify it and build its operator."""
