"""Plays cells on one broker, many at a time, since a trial mostly waits."""

import itertools
import threading
import traceback
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness import Broker

from .application import compile_java
from .faults import FAULTS, TooSlow
from .rows import ROWS, Row
from .stage import Stage, Venue
from .trial import Counts, play

AT_ONCE = 24
STARTING_AT_ONCE = 3
# The delay of delayed jobs is the one clock that the driver cannot hold. A trial that it overtakes gets the next.
DELAYS = (20, 45, 90)


class Cell(NamedTuple):
    row: str
    workers: int
    column: str

    def __str__(self) -> str:
        return f"{self.row}-{self.workers}-{self.column}"


class Trial(NamedTuple):
    cell: Cell
    proxied: bool

    def __str__(self) -> str:
        return f"{self.cell}-{'proxy' if self.proxied else 'direct'}"


@dataclass(frozen=True)
class Result:
    """Each side's counts, or why it has none."""

    direct: Counts | Exception
    proxy: Counts | Exception

    @property
    def complaint(self) -> str | None:
        if isinstance(self.direct, Exception):
            return f"the direct trial broke: {self.direct!r}"
        if isinstance(self.proxy, Exception):
            return f"the trial through the proxy broke: {self.proxy!r}"
        if self.direct.stuck or not any(self.direct):
            return f"direct {self.direct} is no measure: the application did not recover, or the fault missed it"
        if self.proxy.is_worse_than(self.direct):
            return f"direct {self.direct}, through the proxy {self.proxy}"
        return None


class Matrix:
    def __init__(self, broker: Broker, folder: Path, rows: Mapping[str, Row] = ROWS) -> None:
        """Each trial leaves its journal and logs in `folder`, whose path must be short enough for a Unix socket."""
        self._broker = broker
        self._folder = folder
        self._rows = rows
        self._classes = folder / "classes"
        compile_java(self._classes)

    def play(self, cells: Iterable[Cell]) -> dict[Cell, Result]:
        cells = list(cells)
        trials = [Trial(cell, proxied) for cell in cells for proxied in (False, True)]
        outcomes: dict[Trial, Counts | Exception] = {}
        for delay in DELAYS:
            for batch in _batches(trials):
                outcomes |= self._play_batch(batch, delay)
            trials = [trial for trial in trials if isinstance(outcomes[trial], TooSlow)]
        return {cell: Result(outcomes[Trial(cell, False)], outcomes[Trial(cell, True)]) for cell in cells}

    def _play_batch(self, batch: list[Trial], delay: int) -> dict[Trial, Counts | Exception]:
        self._broker.repair()
        venue = Venue(self._broker, self._classes, threading.Semaphore(STARTING_AT_ONCE), threading.Barrier(len(batch)))
        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            return dict(zip(batch, pool.map(lambda trial: self._play_one(trial, venue, delay), batch), strict=True))
        finally:
            # After an interrupt, the trials under way end as soon as their broker does.
            pool.shutdown(wait=False, cancel_futures=True)

    def _play_one(self, trial: Trial, venue: Venue, delay: int) -> Counts | Exception:
        cell, folder = trial.cell, self._folder / str(trial)
        try:
            with Stage(venue, self._rows[cell.row], cell.workers, folder) as stage:
                return play(stage, FAULTS[cell.column], trial.proxied, delay)
        except TooSlow as error:
            return error
        except Exception as error:
            venue.meeting.abort()
            (folder / "traceback").write_text(traceback.format_exc())
            return error


def _batches(trials: list[Trial]) -> list[list[Trial]]:
    """Trials that share their fault must all be under way together, and with no others."""
    sharing = [trial for trial in trials if FAULTS[trial.cell.column].shared]
    others = [trial for trial in trials if trial not in sharing]
    count = -(-len(sharing) // AT_ONCE)
    return [batch for batch in itertools.chain([others], (sharing[at::count] for at in range(count))) if batch]
