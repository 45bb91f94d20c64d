"""Plain tables on standard output."""

from collections.abc import Iterable, Sequence

from rich.table import Column, Table

from petdino_cli.console import stdout


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: bool = True) -> None:
    """After a blank line. With `numbers`, every column but the first is aligned to the right."""
    columns = [Column(name, justify="right" if numbers else "left", overflow="fold") for name in header[1:]]
    table = Table(Column(header[0], overflow="fold"), *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    stdout.print()
    stdout.print(table)
