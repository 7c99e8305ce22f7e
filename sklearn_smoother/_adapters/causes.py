"""Causes of a verification failure that apply to several libraries.

`mismatch=None` means that no leaf was compared, for example because the baseline differs.
"""

from collections.abc import Iterator

from .._core.boosting.links import IdentityLink
from .._core.boosting.losses import BaseLoss, TweedieLoss
from .._utils.diagnosis import Cause, LeafMismatch, Quantity

GPU_TRAINING_CAUSE = Cause("it was trained on a GPU", "refit on the CPU")


def depends_on_raw_predictions(mismatch: LeafMismatch | None) -> bool:
    """Return whether different raw predictions or another leaf formula can explain `mismatch`."""
    return mismatch is not None and mismatch.quantity in (Quantity.HESSIAN, Quantity.VALUE)


def depends_on_baseline(mismatch: LeafMismatch | None) -> bool:
    """Return whether a different baseline, which affects the first round, explains `mismatch`."""
    return mismatch is None or (depends_on_raw_predictions(mismatch) and not mismatch.is_late)


def list_offset_causes(
    parameter_name: str, loss: BaseLoss, mismatch: LeafMismatch | None, *, is_likely: bool
) -> Iterator[Cause]:
    if not depends_on_baseline(mismatch):
        return
    if isinstance(loss, TweedieLoss):
        weight_expression = "exposure" if loss.power == 1 else f"exposure ** {2 - loss.power:g}"
        remedy = (
            "refit without the offset: for an offset of log(exposure), fitting y / exposure with "
            f"sample_weight={weight_expression} minimizes the same loss"
        )
    elif isinstance(loss.link, IdentityLink):
        remedy = "refit on y - offset without the offset, and pass y - offset as y_train"
    else:
        remedy = "refit with the offset as a feature instead"
    cause = Cause(f"fit received a per-row offset ({parameter_name})", remedy)
    yield cause.mark_as_likely(is_likely)


def make_continuation_cause(parameter_name: str, mismatch: LeafMismatch | None) -> Cause:
    """Return the cause for a model that is known to have been trained in several calls."""
    cause = Cause(
        f"training continued on other data ({parameter_name})",
        "refit all trees on one dataset, in one call",
    )
    return cause.mark_as_likely(
        mismatch is not None and (mismatch.is_late or bool(mismatch.tree_sums))
    )


def list_continuation_causes(
    parameter_name: str, mismatch: LeafMismatch | None, round_count: int, max_rounds: int | None
) -> Iterator[Cause]:
    """Yield continued training as a cause, unless `round_count` equals `max_rounds`.

    `max_rounds` is the number of rounds requested in the last fit, or None if it is not recorded.
    """
    cause = make_continuation_cause(parameter_name, mismatch)
    earlier_rounds_match = mismatch is not None and mismatch.is_late
    if max_rounds is not None and round_count > max_rounds:
        yield cause.mark_as_likely()
    elif round_count != max_rounds:
        # Early stopping can leave a continued model with fewer than `max_rounds` rounds.
        yield cause.mark_as_unlikely(not earlier_rounds_match)


def list_parameter_causes(
    mismatch: LeafMismatch | None, parameter_name: str = "a parameter"
) -> list[Cause]:
    if mismatch is None or not depends_on_raw_predictions(mismatch):
        return []
    cause = Cause(
        f"{parameter_name} changed during, between or after fits", "refit with a constant value"
    )
    return [cause.mark_as_unlikely(not mismatch.is_late)]


def make_leaf_assignment_cause(option: str, remedy: str) -> Cause:
    condition = f"{option} assigned a training row to a different leaf than predict does"
    return Cause(condition, f"refit {remedy}").mark_as_unlikely()
