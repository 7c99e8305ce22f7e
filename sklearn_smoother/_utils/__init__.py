"""Model-independent utilities: validation, errors, parallelism and formatting."""
