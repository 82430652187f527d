"""CSV and its relatives, as programs and spreadsheets write them.

Quotes are judged row by row, so that one user's stray quote leaves the other rows as they are.
"""

import csv
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TextIO

from fedpriv.data.formats.lines import bounded_lines
from fedpriv.data.origin import LONGEST_RECORD, Origin, RawRow, is_usual
from fedpriv.data.rows import NULLS
from fedpriv.errors import InputError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 50  # how far down the header may stand
_LONG_TEXT = 100  # lines
_ADVICE = (
    " If it has no header row, give both columns by number, from 1; if it is one user's plain "
    "text, set `format` to text."
)
_REMEDY = "Set `format` to unquoted if quotes are ordinary characters in this file"


@dataclass(frozen=True)
class _Table:
    """The layout of a table. Without authors, `user` is the text's column too."""

    delimiter: str
    width: int
    user: int
    text: int
    quoted: bool  # whether it is known that quotes enclose fields

    def are_rows(self, lines: list[str]) -> bool:
        """Say whether most of these lines would be whole rows if quotes meant nothing."""
        return 2 * sum(map(self._is_row, lines)) > sum(not line.isspace() for line in lines)

    def _is_row(self, line: str) -> bool:
        cells = line.split(self.delimiter)
        if not len(cells) == self.width > 1 or not cells[self.user].strip():
            return False
        return self.delimiter == "\t" or bool(
            cells[self.text][:1].strip()
        )  # in prose, a space follows


def read_delimited(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    """Yield the rows below the first line that names the columns, or all if they are numbered."""
    lines = bounded_lines(text, origin)
    head = list(islice(lines, _TITLE_LINES))
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    start, delimiter, names = find_header(head, origin)
    # pandas heads unnamed columns with numbers, which are then names like any other.
    is_numbered = names[:2] in (["0", "1"], ["1", "2"]) and "".join(names).isdecimal()
    headerless = bool(column_numbers(origin)) and not is_numbered
    if headerless:
        delimiter, width = _delimiter_and_width(head, origin)
        start, names = -1, [str(number + 1) for number in range(width)]
    user_name, text_name = origin.columns(names, "delimited text", _ADVICE)
    user, body = names.index(user_name or text_name), names.index(text_name)
    quoted = origin.options.format == "csv" or (not headerless and head[start].startswith('"'))
    table = _Table(delimiter, len(names), user, body, quoted)
    for line, cells in _records(chain(head[start + 1 :], lines), start + 2, table, origin):
        if not "".join(cells).strip(" \t\x1a"):
            continue
        if len(names) == 1:  # then its writer had no need to quote the delimiter
            cells = [delimiter.join(cells)]
        if "".join(cells[len(names) :]).strip() or (headerless and len(cells) < len(names)):
            _reject(origin, line, table, f"it has {len(cells)} fields, not {len(names)}")
            continue
        cells += [""] * (len(names) - len(cells))
        author, content = cells[user].strip("\ufeff"), cells[body]
        if headerless and is_usual(author, "user") and is_usual(content, "text"):
            continue  # there is a header after all
        if not headerless and (author, content) == (names[user], names[body]):
            continue  # the header again, as in concatenated files
        if user_name and author.strip() in NULLS:
            origin.warnings.add(
                "has rows whose user is a missing value, such as NULL, \\N, nan or None. They "
                "are skipped, like all rows without an author."
            )
            author = ""
        yield author if user_name else None, content


def _records(
    lines: Iterator[str], line: int, table: _Table, origin: Origin
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its cells."""
    again: deque[str] = deque()  # the lines that a stray quote ran into
    taken: list[str] = []  # the lines of the present record
    quoting: Any = csv.QUOTE_NONE if origin.options.format == "unquoted" else csv.QUOTE_MINIMAL
    # Strict, or one stray quote would silently make other users' rows part of one text.
    parse = partial(
        csv.reader, delimiter=table.delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    # Evidence of whether the file's writer quotes fields. No user's text can fake either.
    shows_stray_quotes = shows_quoting = False

    def take() -> str:
        taken.append(again.popleft() if again else next(lines, ""))
        return taken[-1]

    while first := take():
        surplus = first.count(table.delimiter) + 1 - table.width
        may_be_unquoted = surplus == 0 and table.delimiter == "\t" and not table.quoted
        try:
            cells = next(parse(chain([first], iter(take, ""))))
            if may_be_unquoted and len(taken) == 1 and len(cells) < table.width:
                raise csv.Error  # the quotes of two fields have paired up
            if surplus >= 0 and len(taken) > 1 and not table.quoted and table.are_rows(taken[1:]):
                if may_be_unquoted and shows_stray_quotes and not shows_quoting:
                    raise csv.Error
                _report_ambiguous_quotes(origin, line, len(taken), table, shows_quoting)
            elif len(cells) == table.width and (len(taken) > 1 or surplus > 0):
                shows_quoting = True
        except csv.Error as error:
            again.extendleft(filter(None, reversed(taken[1:])))
            del taken[1:]
            cells = []
            if may_be_unquoted:
                shows_stray_quotes = True
                cells = [_unquote(cell) for cell in first.rstrip("\r\n").split("\t")]
            elif "field limit" in str(error):
                raise origin.too_large(line) from None
            else:
                _reject(origin, line, table, str(error))
        if cells and origin.is_decoded("".join(taken), line):
            yield line, cells
        line += len(taken)
        taken.clear()


def _report_ambiguous_quotes(
    origin: Origin, line: int, lines: int, table: _Table, is_quoting: bool
) -> None:
    """Raise on a quoted field that could also be several rows between two stray quotes.

    If the field is short, or the file is known to quote, it is one text with at most a warning.
    """
    problem = (
        f"has quotes on lines {line} and {line + lines - 1} that make one text of what look like "
        f"other users' rows. {_REMEDY}, or to csv if they enclose fields."
    )
    if not is_quoting and (table.delimiter == "\t" or lines > 3):
        raise InputError(f"{origin.name} {problem}")
    is_first = not any(text.startswith("has quotes") for text in origin.warnings)
    if is_first and (not is_quoting or lines > _LONG_TEXT):
        origin.warnings.add(problem)


def _unquote(cell: str) -> str:
    is_enclosed = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"') if is_enclosed else cell


def _reject(origin: Origin, line: int, table: _Table, cause: str) -> None:
    origin.reject(
        line,
        f"is not valid CSV: {cause}. Put a text that holds {table.delimiter!r}, a quote or a line "
        f"break in double quotes, with its own quotes doubled. {_REMEDY}.",
    )


def column_numbers(origin: Origin) -> list[int]:
    """Return the numbers by which the columns were given, if all were."""
    options = origin.options
    given = [options.text_column or ""]
    if options.user_column is not None or not options.public:
        given.append(options.user_column or "")
    by_number = all(name.isdecimal() and len(name) < 9 and int(name) for name in given)
    return list(map(int, given)) if by_number and not options.hints else []


def _delimiter_and_width(head: list[str], origin: Origin) -> tuple[str, int]:
    """Return the delimiter and width that most rows of a table without a header share.

    Every row must then have that width, so a text full of delimiters can only stop the reading.
    """
    shapes = Counter(
        (delimiter, len(cells))
        for delimiter in reversed(_DELIMITERS)  # a tie goes to the one that is rarer in prose
        for cells in csv.reader((line[:100_000] for line in head), delimiter=delimiter)
        if len(cells) >= max(column_numbers(origin))
    )
    if not shapes:
        raise InputError(
            f"{origin.name} has fewer than {max(column_numbers(origin))} columns; check "
            "`user_column` and `text_column`, which count from 1."
        )
    return shapes.most_common(1)[0][0]


def find_header(head: list[str], origin: Origin) -> tuple[int, str, list[str]]:
    """Return the header's line index, delimiter and names, or else the first multi-cell line's."""
    candidates = [
        (number, delimiter, _names(line, delimiter))
        for number, line in enumerate(head[: 1 if column_numbers(origin) else None])
        for delimiter in _DELIMITERS
    ]
    for with_user in (True, False):
        found = [c for c in candidates if origin.has_columns(c[2], with_user=with_user)]
        if found:
            return found[0]
    return next((c for c in candidates if sum(map(bool, c[2])) > 1), (0, ",", head[:1]))


def _names(line: str, delimiter: str) -> list[str]:
    cells = csv.reader([line[:10_000].rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True)
    return [name.strip() for name in next(cells, [])]
