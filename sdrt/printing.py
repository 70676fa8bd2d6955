"""Tables and sizes as plain text."""

import io
from collections.abc import Iterable, Sequence

from rich import filesize

_UNLIMITED_WIDTH = 1 << 30


def table_lines(rows: Iterable[Sequence[str]]) -> list[str]:
    """Lay rows out in columns. Cells are never wrapped, cut or read as markup."""
    from rich.console import Console  # which is slow to import
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED_WIDTH, color_system=None).print(table)
    return [line.rstrip() for line in output.getvalue().splitlines()]


def size_text(nbytes: int) -> str:
    """Write a size as in `1.5 GiB`."""
    unit, suffix = filesize.pick_unit_and_suffix(nbytes // 1024, ["KiB", "MiB", "GiB"], 1024)
    return f"{nbytes / 1024 / unit:.1f} {suffix}"
