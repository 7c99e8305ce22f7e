# C view of a LeafIndex. The pointers are valid for the lifetime of the Python object.
from libc.stdint cimport int32_t, int64_t

from .layout cimport Entry

# If head = leaf_heads[leaf] is nonnegative, the leaf contains only the row `head`, with weight 1.
# Otherwise entry ~head of the tree is a header, whose `row` field counts the entries that follow.
cdef struct LeafIndexView:
    const int64_t* leaf_starts
    const int32_t* leaf_heads
    const Entry* entries
    const int64_t* entry_starts
    Py_ssize_t n_entries
    # NULL if every leaf has weight 1.
    const double* leaf_weights
    bint uses_mean_fallback

cdef struct LeafMembers:
    const Entry* entries
    Py_ssize_t n_entries


cdef inline LeafIndexView get_index_view(leaf_index):
    cdef const int64_t[::1] leaf_starts = leaf_index.leaf_starts
    cdef const int64_t[::1] entry_starts = leaf_index.entry_starts
    cdef const int32_t[::1] leaf_heads = leaf_index.leaf_heads
    cdef const Entry[::1] entries = leaf_index.entries
    cdef const double[::1] leaf_weights = leaf_index.leaf_weights
    cdef LeafIndexView index_view = LeafIndexView(
        &leaf_starts[0], &leaf_heads[0], &entries[0], &entry_starts[0], entries.shape[0], NULL,
        leaf_index.uses_mean_fallback,
    )
    if leaf_weights is not None:
        index_view.leaf_weights = &leaf_weights[0]
    return index_view


cdef inline LeafMembers get_leaf_members(
    const LeafIndexView* index_view, Py_ssize_t tree, Py_ssize_t leaf, Entry* singleton_entry
) noexcept nogil:
    """Return the rows and weights of `leaf`. A one-row leaf is written to `singleton_entry`."""
    cdef int32_t head = index_view.leaf_heads[leaf]
    cdef LeafMembers members
    if head >= 0:
        singleton_entry.row, singleton_entry.weight = head, 1
        members.entries, members.n_entries = singleton_entry, 1
    else:
        members.entries = index_view.entries + index_view.entry_starts[tree] + ~head + 1
        members.n_entries = (members.entries - 1).row
    return members


cdef inline double get_leaf_weight(const LeafIndexView* index_view, Py_ssize_t leaf) noexcept nogil:
    return index_view.leaf_weights[leaf] if index_view.leaf_weights else 1
