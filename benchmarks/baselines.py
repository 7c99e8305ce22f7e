"""Optimized NumPy and SciPy baselines that do not use this package. Keep them optimized."""

import numpy as np
from scipy import sparse
from sklearn.utils import check_array


def _validate_tree_input(forest, X):
    if getattr(forest, "is_categorical_", None) is not None:
        return forest._validate_X_predict(X)
    return check_array(X, dtype=np.float32, accept_sparse="csr", ensure_all_finite=False)


class SciPyForest:
    """S = Q @ A, where Q holds the query leaf indicators and A the leaf-by-row weights."""

    def __init__(self, forest, X_train):
        self.forest, self.X_train = forest, X_train
        X = _validate_tree_input(forest, X_train)
        node_counts = [tree.tree_.node_count for tree in forest.estimators_]
        self.offsets = np.cumsum([0, *node_counts]).astype(np.int32)
        self.in_bag_mask = np.empty((len(node_counts), X.shape[0]), dtype=bool)
        nodes, rows, weights = [], [], []
        for tree_index, sample_indices in enumerate(forest.estimators_samples_):
            tree = forest.estimators_[tree_index].tree_
            counts = np.bincount(sample_indices, minlength=X.shape[0])
            in_bag_indices = np.flatnonzero(np.greater(counts, 0, out=self.in_bag_mask[tree_index]))
            leaves = tree.apply(
                X[in_bag_indices] if sparse.issparse(X) else X.take(in_bag_indices, axis=0)
            )
            nodes.append(leaves.astype(np.int32) + self.offsets[tree_index])
            rows.append(in_bag_indices.astype(np.int32))
            weights.append(
                counts[in_bag_indices] / (tree.weighted_n_node_samples[leaves] * len(node_counts))
            )
        self.A = sparse.csr_array(
            (np.concatenate(weights), (np.concatenate(nodes), np.concatenate(rows))),
            shape=(self.offsets[-1], X.shape[0]),
        )

    def compute_indicators(self, X):
        leaves = self.forest.apply(X).astype(np.int32, order="C") + self.offsets[:-1]
        indptr = np.arange(len(leaves) + 1, dtype=np.int32) * leaves.shape[1]
        return sparse.csr_array(
            (np.ones(leaves.size), leaves.ravel(), indptr), shape=(len(leaves), self.offsets[-1])
        )

    def compute_unsorted_matrix(self, X):
        return self.compute_indicators(X) @ self.A

    def compute_matrix(self, X):
        S = self.compute_unsorted_matrix(X)
        S.sort_indices()
        return S

    def compute_squared_norms(self, X):
        S = self.compute_unsorted_matrix(X)
        return np.add.reduceat(S.data**2, S.indptr[:-1])

    def compute_top_weights(self, S, k):
        out = np.zeros((S.shape[0], k))
        for row, weights in enumerate(np.split(S.data, S.indptr[1:-1])):
            if len(weights) > k:
                weights = weights[np.argpartition(weights, -k)[-k:]]
            out[row, : len(weights)] = weights[np.argsort(-weights)]
        return out

    def explain_queries(self, X, y, k):
        S = self.compute_unsorted_matrix(X)
        return np.column_stack([self.compute_top_weights(S, k), S @ y])

    def compute_medians(self, X, y):
        S, out = self.compute_unsorted_matrix(X), np.empty(X.shape[0])
        for row in range(len(out)):
            row_slice = slice(S.indptr[row], S.indptr[row + 1])
            labels = y[S.indices[row_slice]]
            order = labels.argsort()
            out[row] = labels[order[S.data[row_slice][order].cumsum().searchsorted(0.500123)]]
        return out

    def compute_staged_effective_parameters(self, X):
        leaves = self.compute_indicators(X).indices.reshape(X.shape[0], -1)
        n_trees, weight_sum, curve = leaves.shape[1], 0, []
        for tree_index in range(n_trees):
            weight_sum = weight_sum + self.A[leaves[:, tree_index]]
            curve.append(np.square(weight_sum.data).sum() * (n_trees / (tree_index + 1)) ** 2)
        return np.array(curve) * self.A.shape[1] / X.shape[0]

    def compute_out_of_bag_product(self, V):
        Q = self.compute_indicators(self.X_train)
        oob_mask = ~self.in_bag_mask.T
        Q.data = oob_mask.ravel().astype(float)
        with np.errstate(invalid="ignore", divide="ignore"):
            return Q @ (self.A @ V) * (len(self.in_bag_mask) / oob_mask.sum(axis=1))[:, None]

    def compute_label_outlier_scores(self, y):
        mean, mean_square = self.compute_out_of_bag_product(np.column_stack([y, y**2])).T
        variances = np.maximum(mean_square - mean**2, 0)
        return np.abs(y - mean) / np.sqrt(variances + np.nanmedian(variances))

    def build_leaf_membership(self):
        return (self.compute_indicators(self.X_train).T / len(self.in_bag_mask)).tocsr()

    def compute_proximity(self, X, leaf_membership):
        proximities = self.compute_indicators(X) @ leaf_membership
        proximities.sort_indices()
        return proximities


class NumPyBoosting:
    """Backward pass over blocks of 64 queries, with a sparse product for the leaf sums."""

    def __init__(self, predict_leaves, X_train, learning_rate, l2_penalty=0.0):
        self.predict_leaves = predict_leaves
        self.stages = []
        n_train = len(X_train)
        for leaves in np.ascontiguousarray(predict_leaves(X_train).T, dtype=np.intp):
            Z = sparse.csc_array(
                (np.ones(n_train), leaves, np.arange(n_train + 1)), (leaves.max() + 1, n_train)
            )
            leaf_coefficients = learning_rate / np.maximum(np.bincount(leaves) + l2_penalty, 1e-300)
            self.stages.append((leaves, Z, leaf_coefficients[:, None]))

    def iter_row_blocks(self, X):
        query_leaves, n_train = self.predict_leaves(X).astype(np.intp), len(self.stages[0][0])
        for start in range(0, len(query_leaves), 64):
            block = query_leaves[start : start + 64]
            row_weights, update, columns = (
                np.zeros((n_train, len(block))),
                np.empty((n_train, len(block))),
                np.arange(len(block)),
            )
            for stage in reversed(range(len(self.stages))):
                leaves, Z, leaf_coefficients = self.stages[stage]
                leaf_cotangents = -(Z @ row_weights)
                leaf_cotangents[block[:, stage], columns] += 1
                row_weights += np.take(
                    leaf_cotangents * leaf_coefficients, leaves, axis=0, out=update, mode="clip"
                )
            row_weights += (1 - row_weights.sum(axis=0)) / n_train
            yield row_weights.T

    def compute_matrix(self, X):
        out = np.empty((len(X), len(self.stages[0][0])))
        for block_index, block in enumerate(self.iter_row_blocks(X)):
            out[64 * block_index : 64 * (block_index + 1)] = block
        return out

    def compute_squared_norms(self, X):
        return np.concatenate(
            [np.einsum("ij,ij->i", block, block) for block in self.iter_row_blocks(X)]
        )
