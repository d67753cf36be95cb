"""Files that name classes: a table of `name,id`, or a name on each line."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from retina_plugin.data.labels.layout import Source, is_image
from retina_plugin.data.labels.readers import table
from retina_plugin.data.labels.text import parse_number, read_lines, tidy_name
from retina_plugin.errors import UserError

WAY_OUT = '--class-file names another file, and --class-file none leaves it out'


def class_files(source: Source, nearby: Iterable[Path]) -> Iterable[Path]:
    """`nearby`, unless `--class-file` says otherwise. Raises UserError if that is not there."""
    given = source.options.class_file
    if not given or str(given).lower() == 'none':
        return () if given else nearby
    file = Path(os.path.abspath(os.path.expanduser(given)))
    if not file.is_file():
        raise UserError(f"There is no class file at {file}. Give a file's path, or 'none'.")
    return [file]


def read_classes(
    file: Path, used: Collection[str] = (), count: int | None = None
) -> dict[int, str]:
    """Names by id. Empty for a table that is something else.

    Args:
        file: A table if it is called .csv or .tsv.
        used: The labels in the annotations, which tell a class called Total from a sum.
        count: How many classes there are, if that is known.
    """
    if file.suffix.lower() in ('.csv', '.tsv'):
        return _read_table(file, used)
    lines = read_lines(file)
    if lines and lines[-1][0] != len(lines) != count:
        raise UserError(f'{file} has an empty line among its names, so their ids are unclear.')
    return {id: tidy_name(name) for id, (_, name) in enumerate(lines)}


def class_id(text: str) -> int | None:
    """The whole number that `text` spells, if it does."""
    try:
        number = parse_number(text, '')
    except UserError:
        return None
    return int(number) if number.is_integer() else None


def _read_table(file: Path, used: Collection[str]) -> dict[int, str]:
    rows = [(line, [c for c in cells if c]) for _, (line, cells) in table.read_rows(file, 2)]
    if any(len(cells) > 2 or is_image(cells[0]) for _, cells in rows):
        return {}
    pairs = [(line, cells) for line, cells in rows if len(cells) == 2]
    if pairs and pairs[-1][1][0] == 'Total' and not set(pairs[-1][1]).intersection(used):
        del pairs[-1]
    order = (1, 0)  # keras-retinanet puts the id second.
    if pairs and all(class_id(cell) is None for cell in pairs[0][1]):
        first, second = (cell.lower() for cell in pairs.pop(0)[1])
        if 'name' in second or first.endswith(('id', 'idx', 'index')):
            order = (0, 1)
    numbers = {at: sum(class_id(row[at]) is not None for _, row in pairs) for at in order}
    column = max(order, key=numbers.__getitem__)
    names: dict[int, str] = {}
    taken: set[str] = set()
    for line, cells in pairs if numbers[column] else ():
        name, id = tidy_name(cells[1 - column]), class_id(cells[column])
        if id is None or id in names or name in taken:
            raise UserError(
                f'{file}, line {line}: expected name,id with a new name and a new id. {WAY_OUT}.'
            )
        names[id] = name
        taken.add(name)
    return dict(sorted(names.items()))
