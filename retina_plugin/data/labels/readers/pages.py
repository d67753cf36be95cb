"""Refusing labels for several pages of one file, which would all land on its first."""

from collections import Counter
from collections.abc import Iterable

from retina_plugin.data.labels.drafts import Draft
from retina_plugin.data.labels.layout import Source, words
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import has_frames

_PAGE_WORDS = {'frame', 'page', 'slice', 'plane', 'layer', 'section', 'stack', 'z', 't'}
_PAGE_WORDS |= {'time', 'timepoint', 'depth', 'channel'}
_WITHOUT_PAGES = ('.jpg', '.jpeg', '.bmp')


def names_a_page(field: str) -> bool:
    """Whether a column or an attribute, such as `slice_index`, may say which page a box is on."""
    said = words(field)
    return 'order' not in said and not _PAGE_WORDS.isdisjoint(said)  # CVAT's z_order is not one.


def refuse_if_paged(image: str, sign: str) -> None:
    """Raise UserError if the image has several pages. `sign` says why later ones seem labelled."""
    if not image.lower().endswith(_WITHOUT_PAGES) and has_frames(image):
        raise UserError(
            f'{image} has several frames or pages, and {sign}. Only the first can be trained on. '
            'Save each one as an image of its own.'
        )


def refuse_labelled_pages(source: Source, drafts: Iterable[Draft]) -> None:
    """Raise UserError if such a file is listed twice, or if the labels have a field for pages."""
    field = next(filter(names_a_page, sorted(source.unread_fields)), None)
    for draft in drafts:
        for image, count in Counter(draft.image_paths()).items():
            if count > 1:
                refuse_if_paged(image, f'{source.path} lists it {count:,} times')
            elif field:
                refuse_if_paged(image, f'{field!r} in {source.path} seems to name others')
