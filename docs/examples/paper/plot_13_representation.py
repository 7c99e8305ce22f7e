"""
Figs. 13 and 27: representation bias and model variability
==========================================================

Each forest is refitted with 50 seeds on noiseless labels, and tested on its training rows moved by
up to 0.1. *Representation bias* is the test error of the best of these fits, and *model
variability* is the mean squared distance of the other fits from it. More trees lower both.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_smoother.datasets import marsadd_signal

import _paper as paper

# Use a seed that no replication uses, so that the offsets are independent of the rows.
rng = np.random.default_rng(len(paper.SEEDS))
splits = []
for split in paper.simulate_splits(noise=0):
    X_perturbed = split.X + rng.uniform(-0.1, 0.1, split.X.shape)
    splits.append(split._replace(X_test=X_perturbed, y_test=marsadd_signal(X_perturbed)))

n_repeats = paper.select_size(50, 4)
paper.run_representation_study(
    "Fig. 13: full-depth trees", splits, paper.SELECTED_MAX_FEATURES, n_repeats
)

# %%
# The same with shallow trees.
paper.run_representation_study(
    "Fig. 27: 20 leaves", splits, paper.SELECTED_MAX_FEATURES, n_repeats, max_leaf_nodes=20
)
plt.show()
