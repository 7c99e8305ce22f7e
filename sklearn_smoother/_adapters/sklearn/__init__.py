"""Adapters for scikit-learn's trees, ensembles and nearest neighbors."""
