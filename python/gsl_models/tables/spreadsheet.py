"""CSV output in which the user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

_HARMLESS = re.compile(r"[+-](\d+[.,]?\d*([eE][+-]?\d+)?|[.,]\d+)?")


def as_literal(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@")) and not _HARMLESS.fullmatch(text) else text


def write_csv(file: BinaryIO, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """UTF-8, whatever the locale. The caller has passed the user's text through `as_literal`."""
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows(rows)
    finally:
        text.detach()
