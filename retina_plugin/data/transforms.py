"""The transform that `RetinaDataset` puts in place of the stock image loader."""

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.registry import TRANSFORMS

from retina_plugin.data.images import decode_file


@TRANSFORMS.register_module()
class LoadOrientedImage(LoadImageFromFile):
    """Loads a local file in the orientation that its boxes were drawn in.

    That is the displayed one, unless only the stored one fits the sample's `width` and `height`.
    A file that can't be read raises UserError, which names it.
    """

    def transform(self, results: dict) -> dict:
        declared = (results.get('width', 0), results.get('height', 0))
        image = decode_file(results['img_path'], declared, self.color_type, self.imdecode_backend)
        results['img'] = image.astype(np.float32) if self.to_float32 else image
        results['img_shape'] = results['ori_shape'] = image.shape[:2]
        return results
