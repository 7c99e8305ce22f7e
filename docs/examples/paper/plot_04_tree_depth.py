"""
Fig. 4: trees of limited depth
==============================

Forests that do not interpolate also use fewer effective parameters at new rows than at training
rows. The gap narrows as the trees get fewer leaves. Here ``m = 1/3``, without bootstrap.
"""

import matplotlib.pyplot as plt

import _paper as paper

leaf_counts = paper.select_size([10, 20, 50, 100, 200, None], [10, 50, None])
paper.run_depth_study("Fig. 4: tree depth", paper.simulate_splits(), leaf_counts)
plt.show()
