"""The options of `retina test`."""

from dataclasses import dataclass

from retina_plugin.commands.records.base import Command
from retina_plugin.config.options import Options
from retina_plugin.options import NAME, NUMBER, PATH, argument, option, several, switch, whole


@dataclass(frozen=True)
class Test(Options, Command):
    """Score a model on labelled images, and list its mistakes.

    The scores and plots go in `work_dir`, which with no config is `work_dirs/scores`.
    """

    module = 'test'
    words = ('config', 'model')

    model: str = argument('A model.pth, a training checkpoint or an ONNX file.', PATH)
    split: str | None = option('The split to score. By default, test or else val.', NAME)
    empty: tuple[str, ...] | None = option(
        'A folder of images with none of the classes in them, to count false alarms in. It needs '
        'no other data.',
        several(PATH, repeated=True),
        metavar='DIR',
    )
    out: str | None = option(
        'A pickle file to dump the detections in, as MMDetection does.', PATH, metavar='FILE.pkl'
    )
    show: bool = switch('Show the detections in a window.')
    show_dir: str | None = option('Draw them in WORK_DIR/TIME/DIR.', PATH, metavar='DIR')
    wait_time: float = option('Seconds to show each image.', NUMBER, 2)
    tta: bool = switch('Use test-time augmentation.')
    max_detections: int | None = option(
        "Score this many boxes of an image or a tile. By default COCO's 100, unless an image has "
        'more objects.',
        whole(),
    )

    @property
    def cap(self) -> int | None:
        """The cap that was asked for, by its flag or by its key in the config."""
        written = self.cfg_options.get('model.test_cfg.max_per_img')
        return written if isinstance(written, int) and written > 0 else self.max_detections

    @property
    def has_labels(self) -> bool:
        """Whether there are labelled images to score, and not only `empty` ones."""
        return bool(self.data or not self.empty)

    @property
    def is_onnx(self) -> bool:
        return self.model.lower().endswith('.onnx')

    def given_of(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name)]
