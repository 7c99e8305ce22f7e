"""Reproduce the row sampling (bagging) of each round of a LightGBM model."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import ceil

import numpy as np

from ..._native import sampling
from ..._native.layout import BoolArray, Float64Array
from ..boosting.model_spec import SampleMaskGenerator
from .model_text import TEXT_ROUNDING_ERROR, ModelText


class _BaggingMasks:
    """Generates the candidate in-bag masks of each tree, in the order that LightGBM draws them.

    Boosting discards a round without a split, so the mask of that round must be skipped.
    """

    def __init__(
        self, model_text: ModelText, fractions: list[float], is_positive: BoolArray
    ) -> None:
        """`fractions` is [bagging_fraction] or [neg_bagging_fraction, pos_bagging_fraction]."""
        self._model_text, self._fractions, self._is_positive = model_text, fractions, is_positive
        self._trees_per_round = int(model_text.header["num_tree_per_iteration"])
        self._bagging_freq = int(model_text.params["bagging_freq"])
        self._max_draws = max(int(model_text.params["num_iterations"]), 100)
        self._sample_mask = np.empty(len(is_positive), dtype=bool)
        self._reset_rng()

    def _reset_rng(self) -> None:
        block_indices = np.arange(ceil(len(self._sample_mask) / 1024))
        self._rng_states = (int(self._model_text.params["bagging_seed"]) + block_indices).astype(
            np.uint32
        )
        self._iteration = 0
        self._sample_mask[:] = False

    def _iter_masks(self, counts_as_iteration: bool) -> Iterator[BoolArray]:
        # LightGBM draws no further masks once a mask includes every row.
        needs_new_mask = self._iteration % self._bagging_freq == 0 and not self._sample_mask.all()
        self._iteration += counts_as_iteration
        if not needs_new_mask:
            yield self._sample_mask
            return
        for _ in range(self._max_draws):
            self._draw_mask()
            yield self._sample_mask

    def _draw_mask(self) -> None:
        rng_states = self._rng_states.copy()
        sampling.fill_lightgbm_bagging_mask(
            self._rng_states, self._fractions[0], self._sample_mask.view(np.uint8)
        )
        for fraction in self._fractions[1:]:
            positive_class_mask = np.empty_like(self._sample_mask)
            sampling.fill_lightgbm_bagging_mask(
                rng_states, fraction, positive_class_mask.view(np.uint8)
            )
            np.copyto(self._sample_mask, positive_class_mask, where=self._is_positive)

    def __call__(self, tree_index: int) -> Iterator[BoolArray]:
        is_split = self._model_text.is_split[tree_index - tree_index % self._trees_per_round :][
            : self._trees_per_round
        ]
        # The trees of a round share one mask, which is identified at the round's first split tree.
        if tree_index % self._trees_per_round != is_split.argmax():
            yield self._sample_mask
            return
        counts_as_iteration = self._model_text.is_forest or bool(is_split.any())
        yield from self._iter_masks(counts_as_iteration)
        if tree_index >= self._trees_per_round:
            # Continued training with init_model restarts the random stream.
            self._reset_rng()
            yield from self._iter_masks(counts_as_iteration)


def parse_class_fractions(model_text: ModelText, objective: str) -> list[float]:
    """Return the negative and positive bagging fractions, or [] if bagging ignores the classes."""
    fractions = [
        model_text.get_float_param(f"{class_prefix}_bagging_fraction")
        for class_prefix in ("neg", "pos")
    ]
    uses_class_fractions = (
        model_text.is_enabled("bagging_freq") and objective == "binary" and min(fractions) < 1
    )
    return fractions if uses_class_fractions else []


def list_bagging_mask_factories(
    model_text: ModelText, objective: str, y: Float64Array
) -> list[Callable[[], SampleMaskGenerator]]:
    if not model_text.is_enabled("bagging_freq"):
        return []
    is_positive, class_fractions = y[0] > 0, parse_class_fractions(model_text, objective)
    fractions = (
        class_fractions
        if class_fractions and is_positive.any()
        else [model_text.get_float_param("bagging_fraction")]
    )
    if min(fractions) >= 1:
        return []
    # Random draws are multiples of 2**-15, and the rounding of a fraction in the model text can
    # move the threshold across one multiple.
    threshold_candidates = [
        dict.fromkeys(
            ceil(fraction * (1 + sign * TEXT_ROUNDING_ERROR) * 2**15) for sign in (0, -1, 1)
        )
        for fraction in fractions
    ]
    return [
        partial(
            _BaggingMasks, model_text, [threshold / 2**15 for threshold in thresholds], is_positive
        )
        for thresholds in product(*threshold_candidates)
    ]
