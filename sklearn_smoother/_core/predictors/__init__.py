"""Leaf predictors, which map input rows to leaf indices."""
