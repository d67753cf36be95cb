"""Which outputs a job is to have. These are flags of `retina predict`."""

from dataclasses import dataclass

from retina_plugin.choices import LABEL_FORMATS
from retina_plugin.options import PATH, Record, one_of, option, switch, whole
from retina_plugin.toolkit.predict.file_names import (
    COCO_FILE,
    COUNTS_FILE,
    CSV_FILE,
    GEOJSON_FILE,
    LABELS,
    TRACKS_FILE,
)


@dataclass(frozen=True)
class Wanted(Record):
    """What to write."""

    csv: bool = switch(f'Also write {CSV_FILE}.')
    coco: bool = switch(f'Also write {COCO_FILE}, a data set to train on.')
    labels: str | None = option(
        f'Also write a data set in {LABELS}/, to correct in a labelling tool.',
        one_of(LABEL_FORMATS),
    )
    counts: bool = switch(f'Also write {COUNTS_FILE}.')
    track: bool = switch(f"Number a video's objects, count each once, and write {TRACKS_FILE}.")
    crops: bool = switch('Also save each detection as an image.')
    geojson: bool = switch(f'Also write {GEOJSON_FILE}, for a map.')
    frame_step: int = option("Look at a video's every Nth frame.", whole(), 1)
    no_pictures: bool = switch('Draw nothing.')
    hide_labels: bool = switch('Draw boxes without names and scores.')
    font: str | None = option('A .ttf or .otf font for the labels.', PATH, metavar='FILE')
