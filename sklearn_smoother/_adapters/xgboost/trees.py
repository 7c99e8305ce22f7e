"""Parse the trees of an XGBoost model, and reproduce the row sampling of each tree."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ..._core.predictors.base import compute_leaf_starts, compute_offsets
from ..._core.predictors.booster import BoosterLeafPredictor, BoosterSplits
from ..._core.predictors.categories import CategoricalSplits
from ..._native import sampling
from ..._native.layout import Array, BoolArray
from ..versions import check_known_values
from .serialization import ModelFile

RawParams = dict[str, str]

_TREE_FIELDS = (
    *("base_weights", "categories", "categories_nodes", "categories_segments", "categories_sizes"),
    *("default_left", "id", "leaf_weights", "left_children", "loss_changes", "parents"),
    *("right_children", "split_conditions", "split_indices", "split_type", "sum_hessian"),
    "tree_param",
)
# The split_type codes: 0 is numeric and 1 is categorical.
_SPLIT_TYPES = (0, 1)


class XGBoostNodes:
    """The nodes of all trees, concatenated."""

    def __init__(self, model_file: ModelFile) -> None:
        self._arrays, self._field_names = model_file.arrays, model_file.tree_field_names
        self.node_counts = self._arrays["left_children_counts"]
        self.node_starts = compute_offsets(self.node_counts)
        self.has_vector_leaves = bool(
            (self._arrays["base_weights_counts"] > self.node_counts).any()
        )
        left_children, right_children = (
            self._arrays["left_children"],
            self._arrays["right_children"],
        )
        self.is_split = left_children >= 0
        root_indices = np.repeat(self.node_starts[:-1], self.node_counts)
        self.children = (np.column_stack([left_children, right_children]) + root_indices[:, None])[
            self.is_split
        ]
        # Pruning leaves unreachable nodes in the arrays, so only roots and children can be leaves.
        self.is_leaf = np.zeros(len(left_children), dtype=bool)
        self.is_leaf[self.node_starts[:-1]] = self.is_leaf[self.children] = True
        self.is_leaf &= ~self.is_split
        self.leaf_counts = np.diff(compute_offsets(self.is_leaf)[self.node_starts])
        self.leaf_starts = compute_leaf_starts(self.leaf_counts)
        self.leaf_index_by_node = np.cumsum(self.is_leaf, dtype=np.int32) - 1
        # For a leaf, split_conditions holds the leaf value.
        self.split_conditions = self.get_field("split_conditions", np.float32)
        self.hessian_sums = self.get_field("sum_hessian", np.float32).astype(np.float64)

    def check_known_structure(self, model: object) -> None:
        check_known_values(model, "tree field", self._field_names, _TREE_FIELDS)
        split_types = np.unique(self.get_field("split_type", np.int64)[self.is_split]).tolist()
        check_known_values(model, "split_type", split_types, _SPLIT_TYPES)

    def get_field(self, name: str, dtype: type) -> Array:
        return self._arrays[name].astype(dtype, copy=False)

    def compute_child_indices(self) -> Array:
        """Return the two children of each split, as a split index or `~leaf_index`."""
        node_codes = np.where(self.is_split, np.cumsum(self.is_split) - 1, ~self.leaf_index_by_node)
        children: Array = node_codes[self.children]
        return children

    def _parse_categorical_splits(self) -> CategoricalSplits | None:
        node_indices = self._arrays["categories_nodes"] + np.repeat(
            self.node_starts[:-1], self._arrays["categories_nodes_counts"]
        )
        # A pruned node keeps its categories.
        if not (split_mask := self.is_split[node_indices]).any():
            return None
        word_counts = self._arrays["category_word_counts"]
        return CategoricalSplits(
            compute_offsets(self.is_split)[node_indices[split_mask]],
            self._arrays["category_words"],
            compute_offsets(word_counts)[:-1][split_mask],
            word_counts[split_mask],
            self._arrays["category_word_offsets"][split_mask],
            members_go_left=False,
        )

    def build_leaf_predictor(self) -> BoosterLeafPredictor:
        splits = BoosterSplits(
            self.compute_child_indices(),
            self.get_field("split_indices", np.int64)[self.is_split],
            # XGBoost tests x < threshold, whereas the packed predictor tests x <= threshold.
            np.nextafter(self.split_conditions[self.is_split], np.float32(-np.inf)),
            self.get_field("default_left", np.int8)[self.is_split],
            self._parse_categorical_splits(),
        )
        return BoosterLeafPredictor(splits, self.leaf_starts, np.float32, sparse_fill_value=np.nan)

    def count_column_samples(self, raw_params: RawParams) -> Array:
        """Count each tree's column sampling draws: per tree, level and node, where enabled."""
        samples_by_tree, samples_by_level, samples_by_node = (
            float(raw_params[f"colsample_by{granularity}"]) < 1
            for granularity in ("tree", "level", "node")
        )
        sample_counts = np.full(len(self.node_counts), int(samples_by_tree))
        level_nodes, depth = self.node_starts[:-1], 0
        split_index_by_node = np.cumsum(self.is_split) - 1
        while len(level_nodes) and depth < (int(raw_params["max_depth"]) or np.inf):
            tree_indices = np.searchsorted(self.node_starts, level_nodes, side="right") - 1
            node_counts = np.bincount(tree_indices, minlength=len(sample_counts))
            sample_counts += samples_by_level * (node_counts > 0) + samples_by_node * node_counts
            level_nodes = self.children[
                split_index_by_node[level_nodes[self.is_split[level_nodes]]]
            ].ravel()
            depth += 1
        return sample_counts


class SubsampleMasks:
    """Generates the candidate in-bag masks of each tree.

    A tree's mask is determined by one 32-bit word of a Mersenne Twister stream, which other random
    draws also consume.
    """

    def __init__(
        self,
        nodes: XGBoostNodes,
        raw_params: RawParams,
        version: list[int],
        trees_per_round: int,
        n_rows: int,
    ) -> None:
        self._seed = int(raw_params["seed"])
        self._seed_per_iteration = raw_params["seed_per_iteration"] not in ("0", "false")
        self._trees_per_round = trees_per_round
        self._subsample = float(np.float32(raw_params["subsample"]))
        self._sample_mask = np.empty(n_rows, dtype=bool)
        # Up to XGBoost 3.2, column sampling consumes the first word to seed a separate generator.
        uses_shared_rng = version >= [3, 3]
        self._first_word_index = self._next_word_index = int(not uses_shared_rng)
        self._column_word_counts = uses_shared_rng * nodes.count_column_samples(raw_params)
        # tree_method='approx' samples once for all of a class's trees in a round.
        is_approx = "grow_histmaker" in raw_params["updater"]
        self._trees_per_sample = int(raw_params["num_parallel_tree"]) if is_approx else 1
        # dart draws a random number for every earlier tree, even if no tree is dropped.
        self._search_window = (
            16
            + 2 * int(nodes.node_counts.max()) * self._trees_per_sample
            + 2 * len(nodes.node_counts)
        )
        self._reset_rng(self._seed)

    def _reset_rng(self, seed: int) -> None:
        self._rng = np.random.RandomState(seed % 2**32)
        self._random_words: list[int] = []
        self._first_unused_index = 0

    def __call__(self, tree_index: int) -> Iterator[BoolArray]:
        if tree_index % self._trees_per_sample:
            yield self._sample_mask
            return
        n_words = 1 + int(
            self._column_word_counts[tree_index : tree_index + self._trees_per_sample].sum()
        )
        if self._seed_per_iteration and tree_index % self._trees_per_round == 0:
            self._reset_rng(127 * self._seed + tree_index // self._trees_per_round)
            self._next_word_index = 0 if tree_index else self._first_word_index
        lookahead_indices = range(
            self._first_unused_index, self._first_unused_index + self._search_window
        )
        # The last range covers continued training, which may restart the random stream.
        for word_index in chain(
            [self._next_word_index],
            lookahead_indices,
            range(self._first_word_index, self._search_window),
        ):
            while word_index >= len(self._random_words):
                self._random_words += self._rng.randint(2**32, size=624, dtype=np.uint32).tolist()
            sampling.fill_xgboost_sample_mask(
                self._random_words[word_index], self._subsample, self._sample_mask.view(np.uint8)
            )
            self._first_unused_index, self._next_word_index = word_index + 1, word_index + n_words
            yield self._sample_mask
