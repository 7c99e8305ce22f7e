"""Operators that compute the smoother matrix S from leaves or neighbors."""
