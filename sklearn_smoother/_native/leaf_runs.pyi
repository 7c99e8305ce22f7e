from .._core.boosting.recurrence import TrainingLeafAssignments
from .layout import Array, Float64Array, Int64Array

def find_runs(leaves: Array, out: Array) -> None: ...
def compute_overlaps(
    assignments: TrainingLeafAssignments,
    run_starts: Array,
    tree: int,
    other_trees: Int64Array,
    weights: Float64Array,
    n_active_types: int,
) -> Float64Array: ...
