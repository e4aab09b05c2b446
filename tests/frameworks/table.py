"""The results as Markdown."""

import re
from collections.abc import Mapping
from pathlib import Path

from .faults import FAULTS
from .matrix import Cell, Result
from .rows import ROWS
from .trial import Counts

MARKED = re.compile(r"(?<=<!-- matrix -->).*?(?=<!-- /matrix -->)", re.DOTALL)


def render(results: Mapping[Cell, Result], version: str) -> str:
    rows = dict.fromkeys((cell.row, cell.workers) for cell in results)
    columns = dict.fromkeys(cell.column for cell in results)
    lines = [["Library", "Workers", *(FAULTS[column].title for column in columns)]]
    for row, workers in rows:
        lines.append([ROWS[row].title, str(workers), *(_cell(results[Cell(row, workers, c)]) for c in columns)])
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    key = f"Jobs lost unseen / jobs run twice / errors shown: direct → through amqplug. RabbitMQ {version}."
    return "\n".join([key, "", head, "|---" * len(lines[0]) + "|", *body])


def write(path: Path, table: str) -> None:
    path.write_text(MARKED.sub(lambda _: f"\n{table}\n", path.read_text(), count=1))


def _cell(result: Result) -> str:
    text = f"{_side(result.direct)} → {_side(result.proxy)}"
    return f"**{text}**" if result.complaint else text


def _side(counts: Counts | Exception) -> str:
    if isinstance(counts, Exception):
        return "broke"
    return f"{counts.lost}/{counts.twice}/{counts.errors}" + (f" ({counts.stuck} stuck)" if counts.stuck else "")
