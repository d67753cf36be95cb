"""One reader a format: a module with its name, which is listed in `options.FORMATS`.

A reader has `read`, to fill drafts, `DESCRIPTION`, `SUFFIXES` and, if it takes any of the flags
that only some formats do, `FLAGS`. It recognises its files with one or more of these, and each
counts only where no reader finds anything with those before it:

    find          A format that is made for training.
    last_resort   Files that often lie beside those.
    originals     A tool's own files. People convert them and keep both, so passing one over is a
                  warning.
"""

import os
from importlib import import_module
from pathlib import Path
from types import ModuleType

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.layout import IMAGE_SUFFIXES, Source
from retina_plugin.data.labels.options import FORMATS
from retina_plugin.data.labels.readers.pages import refuse_labelled_pages
from retina_plugin.data.labels.readers.signs import refuse_unread_formats
from retina_plugin.data.labels.unread import note_unread_files
from retina_plugin.errors import UserError
from retina_plugin.options import flag

READERS = {name: import_module(f'{__name__}.{name.replace("-", "_")}') for name in FORMATS}
_STEPS = ('find', 'last_resort', 'originals')
_FLAGS = {name: getattr(reader, 'FLAGS', ()) for name, reader in READERS.items()}


def read(
    source: Source, format: str | None, preferred: str | None = None
) -> tuple[str, dict[str, Draft]]:
    """The format's name and a draft of each split. `preferred` settles an unclear format.

    Raises:
        UserError: The format is unclear, or the files can't be read.
    """
    if source.path.is_file():
        format, files = format or _format_of_file(source, preferred), [source.path]
    else:
        format, files = _format_of_folder(source, format, preferred)
    try:
        drafts = READERS[format].read(source, files)
    except UserError:
        refuse_unread_formats(files)  # Another format's file may only look like this one's.
        raise
    refuse_labelled_pages(source, drafts.values())
    for draft in drafts.values():
        source.handled.update(draft.files())
    if source.split == 'train' and 'val' in drafts:
        source.note_unread(f'In {source.path}', ['the val split, which --val-data replaces'])
    idle = set().union(*_FLAGS.values()).difference(_FLAGS[format])
    flags = [flag(one) for one in sorted(idle) if getattr(source.options, one)]
    source.note_unread(f'Flags that do not apply to {format} data', flags, 'unread_data')
    if source.options.val_data:
        source.handled.add(os.path.abspath(source.options.val_data))
    if source.folders:
        for name, theirs in _found(source, READERS, 'originals').items():
            if name != format and str(theirs[0]) not in source.handled:
                why = f'is not {format} data: --format {name} reads it instead'
                source.leave_out(theirs[:1], why, 'unread_data')
        note_unread_files(source, drafts)
    return format, drafts


def holds_only_images(source: Source) -> bool:
    """Whether it is a folder of images with no file that might be labels, even damaged ones."""
    suffixes = (suffix for reader in READERS.values() for suffix in reader.SUFFIXES)
    if not source.folders or not source.files(*IMAGE_SUFFIXES) or source.files('.txt', *suffixes):
        return False
    refuse_unread_formats(source.files(''))
    return not any(_found(source, READERS, step) for step in _STEPS)


def _found(source: Source, readers: dict[str, ModuleType], step: str) -> dict[str, list[Path]]:
    """The files that each of `readers` recognises in that step, if it does any."""
    finders = {name: getattr(reader, step, None) for name, reader in readers.items()}
    return {name: files for name, find in finders.items() if find and (files := find(source))}


def _format_of_folder(
    source: Source, format: str | None, preferred: str | None
) -> tuple[str, list[Path]]:
    wanted = {format: READERS[format]} if format else READERS
    for step in _STEPS:
        found = _found(source, wanted, step)
        if len(found) == 1 or preferred in found:
            name = preferred if preferred in found else next(iter(found))
            return name, found[name]
        if found:
            seen = ', '.join(f'{name} ({files[0]})' for name, files in found.items())
            raise UserError(
                f'{source.path} holds several formats: {seen}. Choose one with --format, or give '
                'each file that you want as a --data of its own.'
            )
    refuse_unread_formats(source.files(''))
    descriptions = '; '.join(reader.DESCRIPTION for reader in wanted.values())
    skipped = [f'\n{folder} {reason}.' for folder, reason in source.skipped.items()]
    hint = '\nTo learn from a folder that has only images, give `retina train` a --teacher.'
    raise UserError(
        f'Found no annotations in {source.path}. Looked for {descriptions}.'
        + ''.join([*skipped[:3], _why_not(source, wanted)])
        + hint * bool(source.files(*IMAGE_SUFFIXES))
    )


def _why_not(source: Source, wanted: dict[str, ModuleType]) -> str:
    """What the first reader of each extension has against the first such file."""
    reasons = []
    for reader in {one.SUFFIXES: one for one in reversed(wanted.values())}.values():
        for file in source.files(*reader.SUFFIXES)[:1]:
            try:
                reader.read(Source(file, options=source.options), [file])
                reasons.append(f'\nIf {file} holds them, give that file itself.')
            except (UserError, OSError) as error:
                reasons.append(f'\n{error}')
    return ''.join(reasons)


def _format_of_file(source: Source, preferred: str | None) -> str:
    for step in ('last_resort', 'originals'):  # Its content comes before its extension.
        if found := _found(source, READERS, step):
            return list(found)[-1]
    for name, reader in READERS.items():
        if source.files(*reader.SUFFIXES):
            return name
    refuse_unread_formats([source.path])
    if preferred:
        return preferred
    suffixes = dict.fromkeys(suffix for one in READERS.values() for suffix in one.SUFFIXES)
    raise UserError(
        f"Can't tell the format of {source.path} from its name. Give the data set's folder or its "
        f'annotation file ({", ".join(suffixes)}), or say which it is with --format.'
    )
