"""One reader a format. Each has `find`, to recognise its files, and `read`, to fill drafts."""

from types import ModuleType

from retina_plugin.data.layout import Source
from retina_plugin.data.readers import coco, csv, voc, yolo
from retina_plugin.data.records import Draft
from retina_plugin.errors import UserError

READERS: dict[str, ModuleType] = {'coco': coco, 'voc': voc, 'csv': csv, 'yolo': yolo}


def read(
    source: Source, format: str | None, preferred: str | None = None
) -> tuple[str, dict[str, Draft]]:
    """The format's name and a draft of each split. `preferred` settles an unclear format.

    Raises:
        UserError: The format is unknown or unclear, or the files can't be read.
    """
    if format is not None and format not in READERS:
        raise UserError(f'There is no format {format!r}. Choose from {", ".join(READERS)}.')
    if source.path.is_file():
        format = format or _format_of_file(source, preferred)
        return format, READERS[format].read(source, [source.path])
    found = {name: READERS[name].find(source) for name in ([format] if format else READERS)}
    found = {name: files for name, files in found.items() if files}
    if preferred in found:
        found = {preferred: found[preferred]}
    if len(found) > 1:
        seen = ', '.join(f'{name} ({files[0]})' for name, files in found.items())
        raise UserError(f'{source.path} holds several formats: {seen}. Choose one with --format.')
    if not found:
        wanted = [READERS[name].DESCRIPTION for name in ([format] if format else READERS)]
        raise UserError(
            f'Found no annotations in {source.path}. Looked for {"; ".join(wanted)}.'
            + _why_not(source, format)
        )
    [(format, files)] = found.items()
    return format, READERS[format].read(source, files)


def _why_not(source: Source, format: str | None) -> str:
    """What a reader has against the first file with its extension."""
    for name in [format] if format else READERS:
        for file in source.files(*READERS[name].SUFFIXES)[:1]:
            try:
                READERS[name].read(Source(file), [file])
            except UserError as error:
                return f'\n{error}'
            return f'\nIf {file} holds them, give that file itself.'
    return ''


def _format_of_file(source: Source, preferred: str | None) -> str:
    for name, reader in READERS.items():
        if source.files(*reader.SUFFIXES):
            return name
    if preferred:
        return preferred
    raise UserError(
        f"Can't tell the format of {source.path} from its name. Give the data set's folder, a "
        '.json, .xml, .csv or .yaml file, or say which it is with --format. Unpack an archive, '
        'and save a spreadsheet as CSV.'
    )
