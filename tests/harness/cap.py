"""A cap on one process's memory that the kernel enforces."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from .support import MIB, unique


def _own_cgroups() -> Iterator[Path]:
    """The folders of this process's cgroups that may control memory: version 1's, and version 2's."""
    own = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for mount in map(str.split, Path("/proc/self/mountinfo").read_text().splitlines()):
        (root, folder), (kind, _, options) = mount[3:5], mount[-3:]
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in options.split(",")):
            wanted = "" if kind == "cgroup2" else "memory"
            for controllers, path in own:
                if wanted in controllers.split(",") and Path(path).is_relative_to(root):
                    yield folder / Path(path).relative_to(root)


def _make_cgroup(size: int) -> Path | None:
    """A child of our own, so whatever limits the tests still holds. The parent's settings are never changed."""
    for parent in _own_cgroups():
        child = parent / unique("amqplug-test")
        try:
            child.mkdir()
            is_version_2 = (child / "cgroup.controllers").exists()
            (child / ("memory.max" if is_version_2 else "memory.limit_in_bytes")).write_text(str(size))
            # Swap would let the process outgrow the cap.
            for name, value in {"memory.swap.max": 0, "memory.memsw.limit_in_bytes": size}.items():
                if (child / name).exists():
                    (child / name).write_text(str(value))
            return child
        except OSError:
            with contextlib.suppress(OSError):
                child.rmdir()
    return None


class Cap:
    """A memory cgroup, as a container has. Where none can be made, a limit on the process's data."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.cgroup = _make_cgroup(size)

    def around(self, command: Sequence[str | Path]) -> list[str | Path]:
        if not self.cgroup:
            return ["prlimit", f"--data={self.size}", *command]
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', self.cgroup / "cgroup.procs", *command]

    def remove(self) -> None:
        """Once the process has ended."""
        if self.cgroup and self.cgroup.exists():
            self.cgroup.rmdir()


@functools.cache
def can_make_cgroups() -> bool:
    probe = Cap(64 * MIB)
    probe.remove()
    return probe.cgroup is not None
