from typing import final

from .._core.boosting.buffers import PassBuffers
from .._core.boosting.incremental_loss import IncrementalLoss
from .._core.boosting.recurrence import RoundCoefficients, TrainingLeafAssignments
from .._core.boosting.schedule import PassSchedule
from .layout import Float64Array, Int32Array

LANES: int
ROWS_PER_TILE: int

@final
class BoostingPass:
    def __init__(
        self,
        schedule: PassSchedule,
        backward: bool,
        buffers: PassBuffers,
        label_scales: Float64Array | None,
    ) -> None: ...
    def set_incremental_loss(self, loss: IncrementalLoss) -> None: ...
    def process_blocks(self, start: int, stop: int, coefficients: RoundCoefficients) -> None: ...

def read_panel(
    panel: Float64Array, row_ranks: Int32Array, sign: float, out: Float64Array
) -> None: ...
def add_baseline_weights(
    rows: Float64Array, deficits: Float64Array, baseline_weights: Float64Array
) -> None: ...
def add_staged_squares(
    assignments: TrainingLeafAssignments,
    leaves: Int32Array,
    secant_factors: Float64Array,
    leaf_values: Float64Array,
    baselines: Float64Array,
    out: Float64Array,
) -> None: ...
