"""The cores and the memory that this process may use, which a scheduler or container may limit."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


@cache
def usable_cores() -> int:
    """Returns the number of cores that the CPU affinity and the cgroup's quota allow."""
    from joblib import cpu_count

    return cpu_count()


def cores_per_process(processes: int) -> int:
    """Returns this process's part of the cores, as one of `processes` on its node."""
    if processes == 1:
        return usable_cores()
    shared = usable_cores()
    with suppress(OSError):
        # A launcher such as `srun` may have divided the cores already.
        if sys.platform == "linux" and os.sched_getaffinity(0) < os.sched_getaffinity(os.getppid()):
            granted = os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1
            shared = max(shared, min(shared * processes, int(granted)))
    return max(1, shared // processes)


def free_memory(processes: int = 1) -> float:
    """Returns the bytes that this process can still allocate, as one of `processes` on its node.

    The limits are known only on Linux, so elsewhere this is the size of the machine's memory.
    """
    if sys.platform != "linux":
        pages = os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
        return pages * os.sysconf("SC_PAGE_SIZE") / processes if pages else math.inf
    system = _numbers_in(PROC / "meminfo")
    available = 1024 * (system.get("MemAvailable", math.inf) + system.get("SwapFree", 0))
    return max(0, min(min([available, *_free_in_cgroups()]) / processes, _free_address_space()))


def _free_address_space() -> float:
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return math.inf
    return limit - 1024 * _numbers_in(PROC / "self/status").get("VmSize", 0)


def _free_in_cgroups() -> Iterator[int]:
    """Yields what is left of each limit. SLURM sets it on an ancestor of the process's group."""
    versions = (
        (r"^0::/(.*)", CGROUPS, "memory.max", "memory.current", ""),
        (
            r"^\d+:[^:]*\bmemory\b[^:]*:/(.*)",
            CGROUPS / "memory",
            *("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    )
    for pattern, root, limit_file, usage_file, prefix in versions:
        for group in map(Path, re.findall(pattern, _text_of(PROC / "self/cgroup"), re.MULTILINE)):
            for folder in (root / part for part in (group, *group.parents)):
                limit, usage = _text_of(folder / limit_file), _text_of(folder / usage_file)
                if limit.isdecimal() and usage.isdecimal():
                    # The usage includes cached files, which the kernel drops before it kills.
                    stat = _numbers_in(folder / "memory.stat")
                    cached = (stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                    yield int(limit) - int(usage) + sum(cached)


def _numbers_in(path: Path) -> dict[str, int]:
    lines = re.findall(r"^(\w+):?\s+(\d+)", _text_of(path), re.MULTILINE)
    return {name: int(number) for name, number in lines}


def _text_of(path: Path) -> str:
    """Returns no text for a file that this kernel or container does not show."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
