"""Some cells of the matrix, with every row and column among them. tests/frameworks/run plays all."""

import tempfile
from pathlib import Path

import pytest

from frameworks.faults import FAULTS
from frameworks.matrix import Cell, Matrix, Trial
from frameworks.rows import ROWS

CELLS = [
    Cell("celery", 3, "restart"),
    Cell("celery", 1, "drain"),
    Cell("dramatiq", 3, "cut"),
    Cell("bunny", 1, "outage"),
    Cell("connection-manager", 1, "empty"),
    Cell("aio-pika", 3, "drain"),
    Cell("java", 1, "empty"),
    Cell("php", 3, "outage"),
    Cell("pika", 3, "restart"),
]


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(prefix="matrix-") as name:
        yield Path(name)


@pytest.fixture(scope="module")
def results(reserved_broker, folder):
    return Matrix(reserved_broker, folder).play(CELLS)


def test_every_row_and_column_is_played():
    assert {cell.row for cell in CELLS} == ROWS.keys()
    assert {cell.column for cell in CELLS} == FAULTS.keys()


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_the_proxy_is_no_worse_than_direct(results, folder, cell):
    for proxied in (False, True):
        trial = folder / str(Trial(cell, proxied))
        for path in (path for name in ("journal", "traceback", "*.log", "proxy/log") for path in trial.glob(name)):
            print(f"{path.relative_to(folder)}:\n{path.read_text(errors='replace')[-8000:]}")
    assert results[cell].complaint is None
