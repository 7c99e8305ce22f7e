"""Adapters for meta-estimators: Pipelines, target transforms and multi-output models."""
