"""Cost constants for selecting algorithms and for splitting computations into tasks.

Costs are approximate nanoseconds on one thread. They affect results only through rounding. Each
section names the `make bench` suite that measures the effect of changing its constants.
"""

# Suite "threads".
# Below this total cost, starting threads takes more time than it saves.
MIN_PARALLEL_COST_NS = 3e6
# Target cost of one batch of short tasks submitted to a worker thread.
BATCH_COST_NS = 2e6

# Suite "forest".
# Cost of traversing one tree for one row.
TRAVERSAL_COST_NS = 15
# Cost of accumulating one row of S, per leaf and per leaf member.
LEAF_VISIT_COST_NS = 10
LEAF_MEMBER_COST_NS = 2
# Limits on one task's nonzeros of S and cost, so that it fits in the CPU cache and returns quickly.
NNZ_PER_BLOCK = 2**17
TASK_COST_NS = 2e7
# Queries are sorted by leaf if the forest has more members than fit in the CPU cache, there are
# enough queries to share leaves, and their rows are cheap to copy.
MIN_MEMBERS_FOR_SORTING = 2**17
MIN_QUERIES_FOR_SORTING = 128
MAX_COLUMNS_FOR_SORTING = 128

# Suite "large_forests".
# Cost of computing norms from leaf overlaps: per row and pair of trees, per leaf member that is
# indexed by row, and per kernel call.
OVERLAP_COST_NS = 1
MEMBER_INDEXING_COST_NS = 10
OVERLAP_CALL_COST_NS = 2e4

# Suite "boosting": leaf prediction in small trees.
# Cost per row of traversing one tree, and of converting one feature value to a comparison key.
SMALL_TREE_TRAVERSAL_COST_NS = 4.5
KEY_CONVERSION_COST_NS = 2
# Cost per row of the binned predictor, which evaluates every split: per tree, per split, and per
# step of the search for a value's bin.
BINNED_TREE_COST_NS = 0.3
BINNED_SPLIT_COST_NS = 0.013
BIN_SEARCH_STEP_COST_NS = 0.4
# Cost per row of looking up its directions in a group of 32 categorical splits.
BINNED_CATEGORY_GROUP_COST_NS = 0.8
# One-time cost of building the binned predictor: fixed, and per split.
BINNED_SETUP_COST_NS = 1e5
BINNED_SPLIT_SETUP_COST_NS = 80

# Suite "methods".
# Maximum n_queries * n_trees for which an operator caches the leaf indices of its queries.
MAX_CACHED_LEAF_ELEMENTS = 2**23
# Cost of a forest's matrix product: per leaf value, per leaf member, and per call of the algorithm
# that materializes rows of S.
LEAF_VALUE_COST_NS = 1
MEMBER_VALUE_COST_NS = 0.7
ROW_MATMUL_CALL_COST_NS = 1e5

# Suite "influence".
# Maximum size of the dense array of shape (n_rows, n_groups) that grouped explanations use.
MAX_GROUP_TABLE_ELEMENTS = 2**25

# Suite "estimators".
# Cost of traversing one tree in scikit-learn's node layout, and of packing one node and one tree.
UNPACKED_TRAVERSAL_COST_NS = 60
PACK_NODE_COST_NS = 5
PACK_TREE_COST_NS = 15_000

# Suite "boosting": forward and backward passes.
# Cost per training row and tree of a pass over one panel, with constant weights and with
# recomputed working weights.
CONSTANT_WEIGHT_STEP_COST_NS = 2.0
WORKING_WEIGHT_STEP_COST_NS = 5.0
# Maximum cost of one kernel call, so that KeyboardInterrupt is handled promptly.
MAX_KERNEL_CALL_COST_NS = 1e8
# Number of sample groups at which their tables exceed the CPU cache and a pass is about 2x slower.
SAMPLE_GROUPS_IN_CACHE = 20_000
# Cost per sample group and tree, and maximum cost per tree and row at which sample groups are
# cheaper than sorted tiles, both relative to one row of a pass over sample groups.
SAMPLE_GROUP_COST = 2.0
MAX_GROUPED_COST = 0.8
# Maximum number of consecutive trees for which one parallel task computes sample groups.
TREES_PER_GROUPING_TASK = 60
# Limits on the buffers of one pass, which set its number of columns. More columns would share the
# working weights further, but their page faults can cost more than that saves.
MAX_PASS_BYTES = 160 * 2**20
MAX_PASS_COLUMNS = 48
# Limits on a block of rounds: its trees per output, its leaf overlaps per training row and tree,
# and its working weights.
MAX_TREES_PER_BLOCK = 12
MAX_OVERLAPS_PER_ROW = 0.5
MAX_BLOCK_COEFFICIENTS = 2**22
# Number of trees whose leaves determine the order of the training rows.
MAX_SORT_KEY_TREES = 32
# Working weights are computed in batches of at most MAX_COEFFICIENT_ELEMENTS values, unless a batch
# would then be limited to fewer than MIN_ROUNDS_PER_BATCH rounds.
MAX_COEFFICIENT_ELEMENTS = 2**19
MIN_ROUNDS_PER_BATCH = 6

# Suite "large_boosters": the leaf Gram algorithm.
# Cost per row and pair of trees, per floating-point operation of a matrix product, and of the
# Python overhead per group of trees.
TREE_PAIR_COST_NS = 1.0
FLOP_COST_NS = 0.03
TREE_GROUP_COST_NS = 5e5
# Leaves per matrix panel, sample groups per group of trees, and queries per pair summation task.
ROWS_PER_PANEL = 512
MAX_GRAM_SAMPLE_GROUPS = 128
ROWS_PER_PAIR_SUM_TASK = 1024
