"""Tests of the memory check, with mock /proc and /sys directories and with a real ulimit."""

import subprocess
import sys

import numpy as np
import pytest

from sklearn_smoother._native import loss_gradients
from sklearn_smoother._utils.memory import get_available_bytes

MB = 2**20
CGROUP_V2, CGROUP_V1 = "sys/fs/cgroup/", "sys/fs/cgroup/memory/"
DEFAULT_PROC_FILES = {
    "proc/meminfo": "MemTotal:  4096000 kB\nMemFree:  1024 kB\nMemAvailable:  921600 kB\n",
    "proc/self/status": "VmPeak:\t 900000 kB\nVmSize:\t  307200 kB\nVmData:\t  102400 kB\n",
    "proc/self/limits": "Max data size  unlimited  unlimited  bytes\nMax stack size  8388608  9\n",
}
LIMIT_CASES = {
    "no limit": (900, {"proc/self/cgroup": "0::/\n", CGROUP_V2 + "memory.max": "max\n"}),
    "container": (500, {"proc/self/cgroup": "0::/\n", CGROUP_V2 + "memory.max": 500 * MB}),
    "page cache counts as available": (
        250,
        {
            CGROUP_V2 + "memory.max": 500 * MB,
            CGROUP_V2 + "memory.current": 400 * MB,
            CGROUP_V2 + "memory.stat": f"file 9\ninactive_file {100 * MB}\nactive_file {50 * MB}\n",
        },
    ),
    "usage exceeds limit": (
        0,
        {CGROUP_V2 + "memory.max": MB, CGROUP_V2 + "memory.current": 2 * MB},
    ),
    "ancestor cgroup limit": (
        200,
        {
            "proc/self/cgroup": "0::/slurm/job 1/step\n",
            CGROUP_V2 + "slurm/job 1/step/memory.max": 400 * MB,
            CGROUP_V2 + "slurm/job 1/memory.max": 500 * MB,
            CGROUP_V2 + "slurm/job 1/memory.current": 300 * MB,
            CGROUP_V2 + "slurm/job 2/memory.max": MB,
        },
    ),
    "cgroup v1": (
        300,
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/job\n0::/\n",
            CGROUP_V1 + "memory.limit_in_bytes": 2**63 - 4096,
            CGROUP_V1 + "job/memory.limit_in_bytes": 400 * MB,
            CGROUP_V1 + "job/memory.usage_in_bytes": 200 * MB,
            CGROUP_V1 + "job/memory.stat": f"inactive_file 5\ntotal_inactive_file {100 * MB}\n",
        },
    ),
    "cgroup v1 in container": (
        64,
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n",
            CGROUP_V1 + "memory.limit_in_bytes": 64 * MB,
        },
    ),
    "cgroup v1 with unmounted ancestor limit": (
        70,
        {
            "proc/self/cgroup": "4:memory:/pod/abc\n",
            CGROUP_V1 + "memory.limit_in_bytes": 2**63 - 4096,
            CGROUP_V1 + "memory.usage_in_bytes": 30 * MB,
            CGROUP_V1 + "memory.stat": (
                f"hierarchical_memsw_limit {MB}\nhierarchical_memory_limit {90 * MB}\n"
                f"total_active_file {10 * MB}\n"
            ),
        },
    ),
    "only reclaimable slabs are available": (
        220,
        {
            CGROUP_V2 + "memory.max": 500 * MB,
            CGROUP_V2 + "memory.current": 400 * MB,
            CGROUP_V2 + "memory.stat": (
                f"slab_unreclaimable {30 * MB}\nslab_reclaimable {120 * MB}\nslab {150 * MB}\n"
            ),
        },
    ),
    "ulimit -v": (200, {"proc/self/limits": f"Max address space   {500 * MB}  unlimited  bytes"}),
    "ulimit -d": (400, {"proc/self/limits": f"Max data size   {500 * MB}  unlimited  bytes"}),
}


@pytest.mark.parametrize(("expected_megabytes", "files"), LIMIT_CASES.values(), ids=LIMIT_CASES)
def test_available_bytes_is_minimum_over_limits(tmp_path, expected_megabytes, files):
    for relative_path, content in {**DEFAULT_PROC_FILES, **files}.items():
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative_path).write_text(str(content))
    assert get_available_bytes(tmp_path) == expected_megabytes * MB


def test_available_bytes_has_fallback_without_proc_files(tmp_path):
    assert get_available_bytes(tmp_path) > 256 * MB


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_matrix_exceeding_ulimit_raises():
    script = """
import os, resource
import sklearn_smoother as sm
smoother = sm.SmootherForestRegressor(1, max_depth=1).fit([[0]] * 10_000, [0] * 10_000).smoother_
size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (size + 400_000_000,) * 2)
smoother.matrix(dense_output=True)
"""
    process = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert "needs about 0.8 GB of memory, but only 0.4 GB are available" in process.stderr


def test_softmax_memory_error_names_buffer_and_size():
    # With a stride of 0, the rows need no memory, but their 2**60 bytes of pointers do.
    rows = np.lib.stride_tricks.as_strided(np.zeros(1), (2**55, 1), (0, 8))
    with pytest.raises(MemoryError, match=f"{2**60} bytes for row_pointers"):
        loss_gradients.compute_softmax_gradients(rows, rows, rows, rows)
