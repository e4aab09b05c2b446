"""The command line of tests/frameworks/run."""

import argparse
import dataclasses
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import BINARY, Broker
from harness.broker import VERSIONS

from . import table
from .faults import FAULTS
from .matrix import Cell, Matrix
from .rows import ROWS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/frameworks/run",
        description="Plays real libraries through faults, and fails where the proxy is worse than a direct connection.",
        epilog="AMQPLUG_BINARY names the binary to test (default target/quick/amqplug).",
    )
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--columns", nargs="+", choices=list(FAULTS), default=list(FAULTS))
    parser.add_argument("--workers", nargs="+", type=int, choices=[1, 3], default=[1, 3])
    parser.add_argument("--prefetch", type=int, metavar="N", help="in place of each row's own")
    parser.add_argument("--rabbitmq", choices=list(VERSIONS), default="3.10")
    parser.add_argument("--keep-logs", action="store_true", help="also when no cell is worse")
    parser.add_argument(
        "--write", type=Path, metavar="FILE", help="replace the table between its <!-- matrix --> marks"
    )
    options = parser.parse_args()
    if not BINARY.exists():
        parser.error(f"{BINARY} is missing: cargo build --profile quick, or set AMQPLUG_BINARY")
    if options.prefetch is not None and options.prefetch < 1:
        parser.error("--prefetch must be at least 1")
    if options.write and not (options.write.is_file() and table.MARKED.search(options.write.read_text())):
        parser.error(f"{options.write} has no <!-- matrix --> followed by <!-- /matrix -->")
    return options


def main() -> int:
    options, began = parse(), time.monotonic()
    cells = [
        Cell(row, count, column) for row in options.rows for count in options.workers for column in options.columns
    ]
    rows = {name: dataclasses.replace(row, prefetch=options.prefetch or row.prefetch) for name, row in ROWS.items()}
    folder = Path(tempfile.mkdtemp(prefix="matrix-"))
    print(f"Playing {len(cells)} cells, with journals and logs in {folder}", file=sys.stderr)
    broker = Broker(options.rabbitmq, folder / "broker")
    try:
        results = Matrix(broker.start(), folder, rows).play(cells)
    finally:
        broker.destroy()

    text = table.render(results, options.rabbitmq)
    print(text, flush=True)
    if options.write:
        table.write(options.write, text)
    complaints = [f"{cell}: {result.complaint}" for cell, result in results.items() if result.complaint]
    summary = f"{len(complaints)} of {len(results)} cells failed, in {time.monotonic() - began:.0f} s"
    print(*complaints, summary, sep="\n", file=sys.stderr)
    if not complaints and not options.keep_logs:
        shutil.rmtree(folder)
    return 1 if complaints else 0


sys.exit(main())
