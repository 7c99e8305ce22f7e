from typing import final

from typing_extensions import disjoint_base

from .layout import Float64Array, Int32Array, Int64Array

def add_moments(
    leaves: Int32Array,
    raw_predictions: Float64Array,
    weights: Float64Array,
    min_prediction: float,
    moments: Float64Array,
) -> None: ...

@disjoint_base
class LeafObjective:
    def set_leaf_statistics(
        self, gradients: Float64Array, weight_sums: Float64Array, l2_penalty: float, is_newton: bool
    ) -> None: ...

@final
class TweedieObjective(LeafObjective):
    def __init__(self, hessians: Float64Array, power: float) -> None: ...

@disjoint_base
class _PerRowObjective(LeafObjective):
    def __init__(
        self, row_starts: Int64Array, weights: Float64Array, row_params: Float64Array
    ) -> None: ...

@final
class LogisticObjective(_PerRowObjective): ...

@final
class HuberObjective(_PerRowObjective): ...

@final
class SoftmaxObjective(_PerRowObjective): ...

def estimate_leaf_values(
    objective: LeafObjective,
    targets: Float64Array,
    tolerance: Float64Array,
    leaves: Int64Array,
    n_iterations: int,
    max_evaluations: int,
    values: Float64Array,
) -> bool: ...
