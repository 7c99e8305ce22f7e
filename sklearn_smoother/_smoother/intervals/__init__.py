"""Conformal prediction intervals, calibrated on held-out or out-of-bag errors."""
