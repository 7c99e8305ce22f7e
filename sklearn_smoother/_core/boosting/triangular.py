"""Large lower triangular and symmetric matrices, stored as panels of rows.

Panel p holds the rows from `panel_starts[p]` to `panel_starts[p + 1]`, and the columns up to
`panel_starts[p + 1]`. This halves the memory use, and keeps each step short enough to interrupt.
"""

import numpy as np
from scipy.linalg import solve_triangular

from ..._native.layout import Float64Array, Int64Array
from ..._utils.parallel import ExecutionContext

Panels = list[Float64Array]


def allocate_panels(panel_starts: Int64Array) -> Panels:
    return [
        np.zeros((n_rows, stop))
        for n_rows, stop in zip(np.diff(panel_starts), panel_starts[1:], strict=True)
    ]


def _get_first_row(panel: Float64Array) -> int:
    return int(panel.shape[1] - panel.shape[0])


def _invert_diagonal_block(panel: Float64Array) -> Float64Array:
    """Invert the diagonal block of `panel`, which has an implicit unit diagonal."""
    diagonal_block = panel[:, _get_first_row(panel) :]
    inverse: Float64Array = solve_triangular(
        diagonal_block,
        np.eye(len(diagonal_block)),
        lower=True,
        unit_diagonal=True,
        check_finite=False,
    )
    return inverse


def invert_triangular_matrix(system_panels: Panels, context: ExecutionContext) -> None:
    """Replace a unit lower triangular matrix with its inverse."""
    for panel_index, panel in enumerate(
        context.track_progress(system_panels, len(system_panels), "triangular solve")
    ):
        product = np.zeros(panel.shape)
        for solved_panel in system_panels[:panel_index]:
            product[:, : solved_panel.shape[1]] -= (
                panel[:, _get_first_row(solved_panel) : solved_panel.shape[1]] @ solved_panel
            )
        product[:, _get_first_row(panel) :] = np.eye(len(panel))
        panel[:] = _invert_diagonal_block(panel) @ product


def solve_two_sided(
    system_panels: Panels, symmetric_panels: Panels, context: ExecutionContext
) -> None:
    """Overwrite A (`symmetric_panels`) with K = N⁻¹ A N⁻ᵀ, where N is `system_panels`.

    Only the lower triangle of A is read.
    """
    block_inverses = [_invert_diagonal_block(panel) for panel in system_panels]
    panel_triples = list(zip(system_panels, symmetric_panels, block_inverses, strict=True))
    for panel_index, panel_triple in enumerate(
        context.track_progress(panel_triples, len(panel_triples), "triangular solve")
    ):
        system_panel, panel, block_inverse = panel_triple
        first_row = _get_first_row(panel)
        system_panel = system_panel[:, :first_row]
        off_diagonal_block = panel[:, :first_row]
        diagonal_block = panel[:, first_row:]
        # Over the solved columns, `off_diagonal_block` becomes A N⁻ᵀ and `partial_product` is N K.
        partial_product = np.zeros(off_diagonal_block.shape)
        for earlier_system_panel, solved_panel, earlier_inverse in panel_triples[:panel_index]:
            start, stop = _get_first_row(solved_panel), solved_panel.shape[1]
            reduced_block = (
                off_diagonal_block[:, start:stop]
                - off_diagonal_block[:, :start] @ earlier_system_panel[:, :start].T
            )
            off_diagonal_block[:, start:stop] = reduced_block @ earlier_inverse.T
            partial_product[:, start:stop] += system_panel[:, :stop] @ solved_panel.T
            partial_product[:, :start] += system_panel[:, start:stop] @ solved_panel[:, :start]
        cross_term = system_panel @ (off_diagonal_block - partial_product / 2).T
        symmetric_block = (
            np.tril(diagonal_block) + np.tril(diagonal_block, -1).T - cross_term - cross_term.T
        )
        diagonal_block[:] = block_inverse @ symmetric_block @ block_inverse.T
        off_diagonal_block[:] = block_inverse @ (off_diagonal_block - partial_product)
