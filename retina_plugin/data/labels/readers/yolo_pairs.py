"""Which YOLO label file belongs to which image."""

import re
from functools import cache
from pathlib import Path

from retina_plugin.data.labels.finder import ImageFinder
from retina_plugin.data.labels.layout import Source, grouped, is_image
from retina_plugin.data.labels.listings import Listings, fold
from retina_plugin.data.labels.readers.pages import refuse_if_paged
from retina_plugin.data.labels.uploads import as_uploaded, without_prefix
from retina_plugin.errors import UserError

Pairs = list[tuple[Path, Path | None]]  # Each image, and its label file if it has one.

DOTA = 'labelTxt'  # The folder of YOLOv5's oriented boxes, which are in pixels.
_FOLDER_NAMES = ('labels', 'Labels', 'LABELS', DOTA)
_NOT_LABELS = {'classes', 'labels', 'readme', 'train', 'val', 'valid', 'test'}
_PAGE_NUMBER = re.compile(r'[-_. ](page|frame|slice|[zt])?[-_]?\d+$', re.IGNORECASE)


class _LabelFiles:
    """Those for a folder of images: from the folder with `labels` for `images`, or beside them."""

    def __init__(self, images: Path) -> None:
        self.files = _files_for(images)
        # Of every image there, even those of another split.
        self.image_stems = {path.stem for path in images.glob('*') if is_image(path.name)}
        self._exact = {file.stem: file for file in self.files}
        self.spare = [file for file in self.files if file.stem not in self.image_stems]
        self._folded = {fold(file.stem): file for file in self.spare}
        uploads = [file for file in self.spare if without_prefix(file.stem)]
        self._uploads = grouped(uploads, lambda file: fold(without_prefix(file.stem) or ''))

    def of(self, stem: str) -> Path | None:
        """An image's file. Raises UserError if it was uploaded to Label Studio twice."""
        return self._exact.get(stem) or self._folded.get(fold(stem)) or self.of_upload(stem)

    def of_upload(self, stem: str) -> Path | None:
        """The file that has Label Studio's name for an image."""
        files = self._uploads.get(fold(as_uploaded(stem)), [])
        if len(files) > 1:
            raise UserError(
                f'{files[0]} and {files[1]} are of two uploads that were both called {stem}. '
                'Export the project as "YOLO with Images", or give --images its folder below '
                "media/upload in Label Studio's data."
            )
        return files[0] if files else None


def has_label_files(folder: Path, images: list[str]) -> bool:
    """Whether any of these images in a folder has a label file."""
    if not images:
        return False
    files = _LabelFiles(folder)
    return any(files.of(Path(name).stem) for name in images)


def labels_for(source: Source, split: str, images: list[Path]) -> Pairs:
    """Each image with its label file. Names the folders that have none, and labels with no image.

    An image with no file is background, except in Label Studio's export. That has a file for every
    image that a person has seen.
    """
    files_for = cache(_LabelFiles)
    pairs = [(image, files_for(image.parent).of(image.stem)) for image in images]
    takers: dict[Path, Path] = {}
    for image, file in pairs:
        if file and (other := takers.setdefault(file, image)) != image:
            source.findings.add('shared_label', split, f'{file}: {other} and {image}')

    spare: set[Path] = set()
    for folder in dict.fromkeys(image.parent for image in images):
        files = files_for(folder)
        spare.update(files.spare)
        if files.image_stems and not files.files:
            source.findings.add('no_labels', split, str(folder))
    strays = [file for file in sorted(spare.difference(takers)) if _may_be_labels(file, source)]
    _refuse_files_for_pages(strays, images)
    source.leave_out(strays, 'has no image')

    if any(fold(file.stem) != fold(image.stem) for file, image in takers.items()):
        source.leave_out([image for image, file in pairs if not file], kind='unlabelled_image')
        return [(image, file) for image, file in pairs if file]
    return pairs


def label_folders(source: Source) -> list[Path]:
    """The folders that are named for labels and hold some, whether or not images are near."""
    holding = {file.parent for file in source.files('.txt') if _may_be_labels(file, source)}
    return [
        folder
        for folder in sorted(holding)
        if not set(_FOLDER_NAMES).isdisjoint(folder.relative_to(source.path).parts)
    ]


def images_for(source: Source, split: str, folders: list[Path]) -> Pairs:
    """Each label file of these folders with its image, for an export that came without images."""
    pairs: Pairs = []
    listings = Listings()
    for folder in folders:
        files = [file for file in _text_files(folder) if _may_be_labels(file, source)]
        finder = ImageFinder(
            source, folder, split, [file.stem for file in files], listings=listings
        )
        for file in files:
            image = finder.search(file.stem, any_suffix=True) or finder.find(f'{file.stem}.jpg')
            pairs.append((Path(image), file))
    if not source.images and not any(image.exists() for image, _ in pairs):
        raise UserError(
            f'{source.path} has YOLO labels, but none of their images. Name the folder that '
            'holds them with --images.'
        )
    return pairs


def _may_be_labels(file: Path, source: Source) -> bool:
    return file.stem.lower() not in _NOT_LABELS and str(file) not in source.handled


def _refuse_files_for_pages(strays: list[Path], images: list[Path]) -> None:
    """Such as stack_3.txt beside stack.tif."""
    numbered = {_PAGE_NUMBER.sub('', file.stem): file for file in strays}
    for image in images:
        if file := numbered.get(image.stem):
            refuse_if_paged(str(image), f'{file} seems to label one of them')


def _files_for(images: Path) -> list[Path]:
    parts = images.parts
    swaps = [at for at, part in enumerate(parts) if part.lower() in ('images', 'jpegimages')][-1:]
    folders = [Path(*parts[:at], name, *parts[at + 1 :]) for at in swaps for name in _FOLDER_NAMES]
    for folder in filter(Path.is_dir, [*folders, images / 'labels', images]):
        files = _text_files(folder)
        stems = (file.stem for file in files)
        is_label = (s.lower() not in _NOT_LABELS or any(images.glob(f'{s}.*')) for s in stems)
        if any(is_label) or folder == images:
            return files
    return []


def _text_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if file.suffix.lower() == '.txt')
    return [file for file in files if not file.name.startswith('.')]
