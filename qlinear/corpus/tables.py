"""The rows of CSV, TSV and Parquet files, as records."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from qlinear.corpus.fields import has_text_field, is_prose
from qlinear.notices import Notices
from qlinear.textfiles import MAX_RECORD, TOO_LONG, lines, open_bytes

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
HEADER_WITHIN = 20  # lines
BATCH_ROWS = 16


def csv_rows(file: TextIO, path: Path, notices: Notices) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))  # csv has one limit for the process, of 128 KiB
    remaining = (line.lstrip("\ufeff") for line in lines(file, path))
    above, header, delimiter = _header(remaining, path, notices)
    reader = csv.reader(chain([header], remaining), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = above + 1
    try:
        titles = next(reader)
        names = [name if name.strip() else f"column {number}" for number, name in enumerate(titles, 1)]
        if len(set(names)) < len(names):
            raise ValueError(f"{path}, line {start}: two columns have the same name")
        start += 1
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise csv.Error(f"{len(cells)} cells under a header of {len(names)}")
            is_blank = cells == titles or not any(cells)  # files that were joined repeat the header
            row = "" if is_blank else dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
            yield f"{path}, line {start}", row
            start = above + reader.line_num + 1
    except csv.Error as error:
        remedy = "Put quotes around a cell that holds a delimiter or a quote, and double the quotes inside"
        raise ValueError(f"{path}, line {start}: not a valid table: {error}. {remedy}") from None


def _header(remaining: Iterator[str], path: Path, notices: Notices) -> tuple[int, str, str]:
    """The number of lines above the first one that names a column of text, that line, and its delimiter."""
    first = ""
    for above, line in enumerate(islice(remaining, HEADER_WITHIN)):
        splits = {one: next(csv.reader([line], delimiter=one, skipinitialspace=True)) for one in DELIMITERS}
        fitting = [one for one, names in splits.items() if has_text_field(names)]
        # In a file with no header, a row of text may have a cell such as "code".
        if fitting and not (first and any(map(is_prose, splits[fitting[0]]))):
            if first:
                notices.add("the lines above the header are left out", str(path))
            delimiter = max(fitting, key=lambda one: len(splits[one]))
            # With one column, a comma is text: spreadsheets that separate by semicolons do not quote it.
            return above, line, delimiter if len(splits[delimiter]) > 1 else NO_DELIMITER
        first = first or ("" if line.startswith("sep=") else line.strip(f"{DELIMITERS} \n"))
    raise ValueError(f'{path} needs a header with a column such as "text" or "messages"; it starts with {first!r:.80}')


def parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            # Without these options, pyarrow holds a whole row group's column in memory.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for group in map(table.metadata.row_group, range(table.num_row_groups)):
                if group.total_byte_size > max(group.num_rows, 1) * MAX_RECORD:
                    raise ValueError(f"its rows are {TOO_LONG}")
            batches = table.iter_batches(BATCH_ROWS, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", blank_for_null(row)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
            raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def blank_for_null(row: dict[str, Any]) -> dict[str, Any]:
    """In a table, a null is an empty cell."""
    return {name: "" if cell is None else cell for name, cell in row.items()}
