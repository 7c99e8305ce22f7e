"""Check available memory before allocating, since Linux overcommits and later kills the process."""

import os
import re
from collections.abc import Iterator
from math import inf
from pathlib import Path, PurePosixPath

_MEMORY_CHECK_THRESHOLD_BYTES = 2**27
_RECLAIMABLE_FIELDS = ("active_file", "inactive_file", "slab_reclaimable")
# For cgroup v2 and v1: the line pattern in /proc/self/cgroup, the mount directory, the limit
# filename, the usage filename, and the prefix of the statistics that include descendant cgroups.
_CGROUP_LAYOUTS = [
    (r"^0::/(.*)", "", "memory.max", "memory.current", ""),
    (
        r"[:,]memory[\w,]*:/(.*)",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
    ),
]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _parse_bytes(text: str, field_name: str = "", default: float = 0) -> float:
    """Parse the byte count after `field_name` at the start of a line, or return `default`."""
    regex_match = re.search(rf"^{field_name}\s*(\d+)( kB)?", text, re.MULTILINE)
    return int(regex_match[1]) * (1024 if regex_match[2] else 1) if regex_match else default


def _iter_cgroup_free_bytes(root: Path) -> Iterator[float]:
    """Yield the free bytes under the limits of the process's cgroup and of all its ancestors.

    Inside a container, the process's cgroup may be mounted as the root.
    """
    for line_pattern, mount_directory, limit_filename, usage_filename, prefix in _CGROUP_LAYOUTS:
        regex_match = re.search(line_pattern, _read_text(root / "proc/self/cgroup"), re.MULTILINE)
        process_cgroup = PurePosixPath(regex_match[1] if regex_match else "")
        for cgroup in (process_cgroup, *process_cgroup.parents):
            directory = root / "sys/fs/cgroup" / mount_directory / cgroup
            # The kernel frees the page cache and reclaimable slabs before invoking the OOM killer.
            stat_text = _read_text(directory / "memory.stat")
            reclaimable_bytes = sum(
                _parse_bytes(stat_text, prefix + field_name) for field_name in _RECLAIMABLE_FIELDS
            )
            used_bytes = max(
                _parse_bytes(_read_text(directory / usage_filename)) - reclaimable_bytes, 0
            )
            yield _parse_bytes(_read_text(directory / limit_filename), default=inf) - used_bytes
            # cgroup v1 also reports the limits of ancestors that a container does not mount.
            yield _parse_bytes(stat_text, "hierarchical_memory_limit", inf) - used_bytes


def get_available_bytes(root: Path = Path("/")) -> float:
    """Return the minimum free bytes under the system memory, cgroup limits and ulimits."""
    limits_text = _read_text(root / "proc/self/limits")
    status_text = _read_text(root / "proc/self/status")
    free_byte_counts = [
        _parse_bytes(_read_text(root / "proc/meminfo"), "MemAvailable:", inf),
        _parse_bytes(limits_text, "Max address space", inf) - _parse_bytes(status_text, "VmSize:"),
        _parse_bytes(limits_text, "Max data size", inf) - _parse_bytes(status_text, "VmData:"),
        *_iter_cgroup_free_bytes(root),
    ]
    if hasattr(os, "sysconf"):
        free_byte_counts.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return max(min(free_byte_counts), 0)


def needs_memory_check(n_bytes: float) -> bool:
    return n_bytes > _MEMORY_CHECK_THRESHOLD_BYTES


def require_memory(n_bytes: float, description: str, remedy: str) -> None:
    if needs_memory_check(n_bytes) and n_bytes > (free_bytes := get_available_bytes()):
        raise MemoryError(
            f"{description} needs about {n_bytes / 1e9:,.1f} GB of memory, but only "
            f"{free_bytes / 1e9:,.1f} GB are available. {remedy}"
        )
