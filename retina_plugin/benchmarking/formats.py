"""A table as Markdown, CSV and LaTeX. A row's name stays text in each."""

import re
from typing import Any

from retina_plugin.benchmarking.table import COST_COLUMNS, NAME_COLUMN, Column, Row, Table, cells
from retina_plugin.spreadsheets import csv_line

# An underscore inside a word is no mark-up.
_MARKDOWN = re.compile(r'[\\|<>*`\[\]&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-]')
_LATEX = {
    **{sign: f'\\{sign}' for sign in '#$%&_{}'},
    '\\': r'\textbackslash{}',
    '^': r'\textasciicircum{}',
    '~': r'\textasciitilde{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
    '±': r'$\pm$',
    # A line's end would take these as its arguments.
    '[': '{[}',
    '*': '{*}',
}
_ROWS_ON_A_PAGE = 30


def _one_line(text: str) -> str:
    return ' '.join(text.split())


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r'\\\g<0>', _one_line(text))


def _latex_text(text: str) -> str:
    return re.sub('-(?=-)', '-{}', _one_line(text).translate(str.maketrans(_LATEX)))


def markdown(table: Table) -> str:
    """The table, its notes, and why any row failed."""
    titles, *rows = ([*map(_markdown_text, line)] for line in cells(table.columns, table.rows))
    lines = [f'| {" | ".join(line)} |' for line in (titles, ['---'] * len(titles), *rows)]
    failures = [f'\n{_markdown_text(failure)}' for failure in table.failures()]
    return '\n'.join([*lines, '', *map(_markdown_text, table.notes()), *failures])


def latex(table: Table, name: str = 'benchmark') -> str:
    """Floating tables that each fit a page. The first has the notes, and the label `tab:NAME`.

    Scores and costs are set apart, and many rows are continued in further floats.
    """
    label = 'tab:' + re.sub('[^A-Za-z0-9]+', '-', name)
    caption = rf'\caption{{{_latex_text(" ".join(table.notes()))}}}' + f'\n\\label{{{label}}}'
    scores = [column for column in table.columns if column not in (NAME_COLUMN, *COST_COLUMNS)]
    costs = [column for column in table.columns if column in COST_COLUMNS]
    floats = []
    for columns in filter(None, (scores, costs)):
        for start in range(0, len(table.rows), _ROWS_ON_A_PAGE):
            rows = table.rows[start : start + _ROWS_ON_A_PAGE]
            floats.append(_latex_float([NAME_COLUMN, *columns], rows, caption))
            caption = rf'\caption{{Table~\ref{{{label}}}, continued.}}'
    return '\n'.join([r'% Needs \usepackage{booktabs,graphicx}.', *floats])


def _latex_float(columns: list[Column], rows: list[Row], caption: str) -> str:
    titles, *body = (' & '.join(map(_latex_text, line)) + r' \\' for line in cells(columns, rows))
    alignment = ''.join('l' if column.digits is None else 'r' for column in columns)
    lines = [
        r'\begin{table*}',
        r'\centering\small',
        caption,
        r'\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%',  # It only shrinks.
        rf'\begin{{tabular}}{{{alignment}}}',
        r'\toprule',
        titles,
        r'\midrule',
        *body,
        r'\bottomrule',
        r'\end{tabular}}',
        r'\end{table*}',
    ]
    return '\n'.join(lines)


def csv(table: Table) -> bytes:
    """Numbers stay numbers, so a spread has a column of its own. Each row carries the notes."""
    columns: dict[str, list[Any]] = {}
    for column in table.columns:
        if column.digits is None:
            columns[column.title] = [*map(column.text, table.rows)]
            continue
        pairs = zip(*map(column.numbers, table.rows))
        for title, values in zip((column.title, f'{column.title} std'), pairs):
            if any(value is not None for value in values):
                columns[title] = [value and round(value, column.digits + 3) for value in values]
    columns['notes'] = [' '.join(table.notes())] * len(table.rows)
    # Excel knows UTF-8 by this mark.
    return '\ufeff'.encode() + b''.join(map(csv_line, [[*columns], *zip(*columns.values())]))
