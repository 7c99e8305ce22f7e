"""The content of a TrainingDataMismatchError: what was compared, and the possible causes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from typing import NamedTuple


class Likelihood(IntEnum):
    LIKELY = 0
    POSSIBLE = 1
    UNLIKELY = 2


class Cause(NamedTuple):
    """A possible cause, formatted as "If {condition}, {remedy}." because it is not proven."""

    condition: str
    remedy: str
    likelihood: Likelihood = Likelihood.POSSIBLE

    def mark_as_likely(self, is_likely: bool = True) -> "Cause":
        return self._replace(likelihood=Likelihood.LIKELY) if is_likely else self

    def mark_as_unlikely(self, is_unlikely: bool = True) -> "Cause":
        return self._replace(likelihood=Likelihood.UNLIKELY) if is_unlikely else self


WRONG_ROWS_CAUSE = Cause(
    "X_train differs from the X that was passed to fit",
    "pass that X as X_train=, in the row order and column order used in fit",
)
WRONG_LABELS_CAUSE = Cause(
    "y_train differs from the y that was passed to fit",
    "pass that y as y_train=, in the row order of X_train",
)
WRONG_WEIGHTS_CAUSE = Cause(
    "sample_weight differs from the weights that were passed to fit",
    "pass those weights as sample_weight=, or None if fit received no weights",
)
TARGET_ENCODER_CAUSE = Cause(
    "a TargetEncoder encoded the training rows",
    "pass the result of its fit_transform as X_train, because its transform gives other values",
    Likelihood.UNLIKELY,
)


class Quantity(Enum):
    ROW_COUNT = "row count"
    WEIGHT = "total weight"
    HESSIAN = "hessian sum"
    VALUE = "value"


def format_value_pair(stored_value: float, recomputed_value: float) -> tuple[str, str]:
    """Format two numbers with enough significant digits to distinguish them."""
    for n_digits in range(6, 18):
        texts = f"{stored_value:.{n_digits}g}", f"{recomputed_value:.{n_digits}g}"
        if texts[0] != texts[1]:
            break
    return texts


@dataclass(frozen=True, kw_only=True)
class LeafMismatch:
    """A leaf whose stored and recomputed quantities differ, in the first tree with a mismatch."""

    quantity: Quantity
    tree: int
    # Leaves are numbered from 0 within their tree.
    leaf: int
    stored: float
    recomputed: float
    # The stored and recomputed sums over the tree's leaves, if they differ. None for VALUE.
    tree_sums: tuple[float, float] | None = None
    # Whether `quantity` matches in earlier rounds, which wrong data would also have affected.
    is_late: bool = False
    # Whether the model stores row counts, and they match the recomputed counts.
    counts_match: bool = False
    # Whether y_train and sample_weight reproduce the stored baseline prediction.
    start_matches: bool = False
    # The name of the parameter whose row sampling was reproduced for this tree.
    sampling_parameter: str | None = None
    # Whether the class labels determine which rows the tree was fitted on.
    labels_select_rows: bool = False

    @property
    def may_be_misassigned(self) -> bool:
        """Whether the tree may have the correct rows, but assigned to different leaves."""
        if self.quantity is Quantity.VALUE or self.counts_match:
            return False
        # With row sampling, the tree sums can also differ because different rows were sampled.
        return self.tree_sums is None or self.sampling_parameter is not None

    def format_description(self) -> str:
        stored_text, recomputed_text = format_value_pair(self.stored, self.recomputed)
        if self.quantity is Quantity.VALUE:
            source = "y_train gives"
        elif self.quantity is Quantity.ROW_COUNT and not self.labels_select_rows:
            source = "X_train gives"
        else:
            source = "X_train, y_train and sample_weight give"
        text = (
            f"tree {self.tree}, leaf {self.leaf} stores {self.quantity.value} {stored_text}, but "
            f"{source} {recomputed_text}"
        )
        if self.sampling_parameter is not None:
            text += f" after reproducing the row sampling of {self.sampling_parameter}"
        if self.tree_sums is not None:
            text += " (summed over the tree: stored {}, recomputed {})".format(
                *format_value_pair(*self.tree_sums)
            )
        if self.is_late:
            text += f". The stored and recomputed {self.quantity.value}s match in earlier trees"
        return text


def iter_data_causes(
    mismatch: LeafMismatch, *, has_classes: bool, weights_select_rows: bool
) -> Iterator[Cause]:
    """Yield the data-related causes of `mismatch`, for a model that stores its leaf sizes.

    `weights_select_rows` is whether sample_weight can change a leaf's row count.
    """
    quantity = mismatch.quantity
    if quantity is Quantity.VALUE:
        yield WRONG_LABELS_CAUSE
        return
    if quantity is Quantity.ROW_COUNT or mismatch.may_be_misassigned:
        yield WRONG_ROWS_CAUSE
        yield TARGET_ENCODER_CAUSE
    # If the row counts match, a booster's hessians depend on the labels through the baseline.
    affects_baseline = quantity is Quantity.HESSIAN and mismatch.counts_match
    if affects_baseline or (mismatch.labels_select_rows and not mismatch.counts_match):
        yield WRONG_LABELS_CAUSE
    if quantity is not Quantity.ROW_COUNT or weights_select_rows:
        yield WRONG_WEIGHTS_CAUSE
    yield WRONG_ROWS_CAUSE.mark_as_unlikely(mismatch.counts_match)
    # Class labels also determine the class weights.
    if has_classes or quantity is Quantity.HESSIAN:
        yield WRONG_LABELS_CAUSE.mark_as_unlikely(quantity is not Quantity.HESSIAN)


@dataclass(frozen=True)
class Diagnosis:
    evidence: str | LeafMismatch
    causes: tuple[Cause, ...]
    # A warning about an untested library version, which can invalidate `evidence` and `causes`.
    notice: str | None = None

    def add_causes(self, causes: Iterable[Cause]) -> "Diagnosis":
        return replace(self, causes=(*self.causes, *causes))

    def format_message(self) -> str:
        mismatch = self.evidence
        description = mismatch if isinstance(mismatch, str) else mismatch.format_description()
        # A repeated cause keeps its highest likelihood, and ties keep their order.
        ranked_causes = sorted(self.causes, key=lambda cause: cause.likelihood)
        lines = list(
            dict.fromkeys(f"If {cause.condition}, {cause.remedy}." for cause in ranked_causes)
        )
        message = f"Verification failed: {description}. "
        if len(lines) == 1:
            message += lines[0]
        else:
            message += "Possible causes, most likely first:"
            message += "".join(f"\n{rank}. {line}" for rank, line in enumerate(lines, 1))
        return message if self.notice is None else f"{self.notice} {message}"
