"""`RandomView`: the photo recipes' augmentation, which resamples an image only once."""

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import autocast_box_type

from retina_plugin.choices import AUGMENTS
from retina_plugin.data.samples.windows import SLIVER, visible
from retina_plugin.errors import UserError

AIM = 'aim'  # A sample's key for an xyxy box, in its file's pixels, that a crop should hold.
_GREY = (114, 114, 114)  # Where the window reaches past the image.
THINNEST = 2  # Pixels. A thinner box shows nothing to learn from.


@TRANSFORMS.register_module()
class RandomView(BaseTransform):
    """Cuts a square window from the image at a random zoom, then flips it and changes its colours.

    A box that the window cuts to a sliver becomes an ignore region.

    Args:
        scale: The size that test images are fitted into. None for their own size.
        crop_size: The window's side in pixels.
        zoom: The range of sizes relative to `scale`, drawn evenly in its logarithm.
        stretch: The most by which width and height are zoomed differently.
        on_object: The share of windows that are placed to hold a box. Rare classes are favoured.
        colour: The largest change in hue (in turns), saturation and brightness (as shares).
        min_visible: A box with less than this share of its area in the window is a sliver.
        augment: 'photo' flips left to right. 'aerial' also flips upside down and makes quarter
            turns. 'none' only cuts the window, with no zoom, flip or change of colour.
    """

    def __init__(
        self,
        scale: tuple[int, int] | None,
        crop_size: int,
        zoom: tuple[float, float] = (0.6, 1.5),
        stretch: float = 1.0,
        on_object: float = 0.5,
        colour: tuple[float, float, float] = (0.015, 0.5, 0.3),
        min_visible: float = SLIVER,
        augment: str = 'photo',
    ) -> None:
        if augment not in AUGMENTS:
            raise UserError(f'augment is {augment!r}, not one of {AUGMENTS}.')
        if not 0 < zoom[0] <= zoom[1] or stretch < 1 or crop_size < 1:
            raise UserError('RandomView needs 0 < zoom[0] <= zoom[1], stretch >= 1, crop_size > 0.')
        self.scale, self.crop_size, self.augment = scale, crop_size, augment
        self.zoom, self.stretch, self.colour = zoom, stretch, colour
        self.on_object, self.min_visible = on_object, min_visible

    @property
    def longest_shown(self) -> float:
        """The longest object, at `scale`, that a tenth of the zooms or more fit into the window."""
        if self.augment == 'none':
            return self.crop_size
        least, most = self.zoom
        return self.crop_size / (least * (most / least) ** 0.1)

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        image, side = results['img'], self.crop_size
        boxes = results['gt_bboxes'].numpy().reshape(-1, 2, 2)
        ignored = results.get('gt_ignore_flags', np.zeros(len(boxes), bool))
        labels = results['gt_bboxes_labels']

        size = np.array(image.shape[1::-1])
        zoom = self._zoom(size)
        if (aim := results.get(AIM)) is None:
            held = self._object(boxes[~ignored], labels[~ignored])
        else:
            held = np.reshape(aim, (2, 2)) * size / results['ori_shape'][::-1]
        corner = self._corner(size * zoom, None if held is None else held * zoom)
        turn = self._turn()
        # A point p of the image goes to matrix @ p + shift in the window.
        matrix, shift = turn * zoom, turn @ (-corner - side / 2) + side / 2
        # Boxes count from a pixel's corner, and OpenCV from its centre.
        affine = np.c_[matrix, shift + matrix.sum(axis=1) / 2 - 0.5]
        view = cv2.warpAffine(image, affine, (side, side), borderValue=_GREY)

        moved = np.sort(boxes @ matrix.T + shift, axis=1)
        # The image may be a tile, which has cut some of its boxes already.
        before = [one.get('visible', 1) for one in results.get('instances', ())]
        cut, share = visible(moved.reshape(-1, 4), (0, 0, side, side))
        share *= before if len(before) == len(share) else 1
        thin = (cut[:, 2:] - cut[:, :2]).min(axis=1) < THINNEST
        sliver, kept = thin | (share < self.min_visible), share > 0
        results.update(
            img=view if self.augment == 'none' else self._recoloured(view),
            img_shape=(side, side),
            scale_factor=tuple(zoom.tolist()),
            gt_bboxes=type(results['gt_bboxes'])(cut[kept].astype(np.float32)),
            gt_bboxes_labels=labels[kept],
            gt_ignore_flags=(ignored | sliver)[kept],
        )
        return results

    def _zoom(self, size: np.ndarray) -> np.ndarray:
        fitted = (np.sort(self.scale) / np.sort(size)).min() if self.scale else 1.0
        if self.augment == 'none':
            return np.full(2, fitted)
        stretch = self.stretch ** np.random.uniform(-0.5, 0.5)
        return fitted * np.exp(np.random.uniform(*np.log(self.zoom))) * stretch ** np.r_[1, -1]

    def _object(self, boxes: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """The box that the window is to hold, if any."""
        if not len(boxes) or np.random.random() >= self.on_object:
            return None
        classes = labels & 0xFFFFFFFF  # A label may carry its box's score.
        of_a_class = boxes[classes == np.random.choice(np.unique(classes))]
        return of_a_class[np.random.randint(len(of_a_class))]

    def _corner(self, size: np.ndarray, box: np.ndarray | None) -> np.ndarray:
        """The window's top left corner, in the zoomed image's pixels."""
        room = size - self.crop_size
        low, high = np.minimum(room, 0), np.maximum(room, 0)
        if box is not None:
            low, high = np.sort([box[1] - self.crop_size, box[0]], axis=0).clip(low, high)
        return np.random.uniform(low, high).round()

    def _turn(self) -> np.ndarray:
        """A 2 x 2 matrix that flips, and for overhead images also swaps the axes."""
        across, down, swap = np.random.choice([-1, 1], 3)
        if self.augment == 'aerial':
            return np.diag([across, down])[::swap]
        return np.diag([across if self.augment == 'photo' else 1, 1])

    def _recoloured(self, image: np.ndarray) -> np.ndarray:
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise UserError("RandomView changes 8-bit colour images. Set augment='none'.")
        hue, saturation, value = np.random.uniform(-1, 1, 3) * self.colour
        levels = np.arange(256)
        table = np.c_[(levels + hue * 180) % 180, levels * (1 + saturation), levels * (1 + value)]
        table = table.clip(0, 255).astype(np.uint8)[:, None]
        hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), table)
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)


@TRANSFORMS.register_module()
class RandomTranspose(BaseTransform):
    """Swaps x and y in half of the images. With both flips, that gives every quarter turn."""

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        if np.random.random() < 0.5:
            boxes = results['gt_bboxes']
            results['gt_bboxes'] = type(boxes)(boxes.tensor[:, [1, 0, 3, 2]])
            results['img'] = np.ascontiguousarray(results['img'].swapaxes(0, 1))
            results['img_shape'] = results['img'].shape[:2]
        return results
