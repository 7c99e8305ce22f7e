"""Boosting under any loss, linearized by fixing the working weights; see docs/background.md."""

from .operator import BoostingOperator

__all__ = ["BoostingOperator"]
