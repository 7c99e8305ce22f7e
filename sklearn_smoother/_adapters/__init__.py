"""Adapters that convert fitted models to operators. Only they access model internals."""
