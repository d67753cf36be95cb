"""The registered dataset."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import BaseDetDataset
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs
from mmdet.registry import DATASETS
from mmengine.dataset import force_full_init
from mmengine.logging import MessageHub, print_log

from retina_plugin.compat import concat_categories, label_scores, unlabelled_classes
from retina_plugin.compat.label_scores import SCORED, label_with_score
from retina_plugin.compat.unlabelled_classes import UNLABELLED
from retina_plugin.data.labels.checks import log_findings, obstacle
from retina_plugin.data.labels.classes import match_names
from retina_plugin.data.labels.cleaning import THIN
from retina_plugin.data.labels.layout import ALL
from retina_plugin.data.labels.loading import DataSet, PathLike, load_data
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.data.labels.records import Kind, Split
from retina_plugin.data.samples.transforms import LoadOrientedImage, PackPlanes
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.values import DamagedImage


@DATASETS.register_module()
class RetinaDataset(BaseDetDataset):
    """Data in any format that `load_data` reads, checked as it is read.

    Give `data_root` and `split`, or `ann_file` and `data_prefix` as for `CocoDataset`.
    `metainfo.classes`, if given, fixes the order of labels and is matched to the data by name.
    A sample from a set that leaves classes unlabelled has their labels in its metainfo, as
    `unlabelled_classes`.

    Args:
        data_root: What `load_data` takes, or the folder that `ann_file` is relative to.
        split: 'train', 'val', 'test' or 'all'. By default 'val' in test mode, else 'train'.
        training_classes: The classes that the model learns, for use if `metainfo` has none.
        one_of_several: It is inside a `ConcatDataset`, so it may leave classes unlabelled.
        records: The images to serve in place of the split's, as a run settles them for its model.
        hold_out: If False, no validation split is made, for a run that never validates.
        kwargs: The fields of `DataOptions`, such as `images`, and `BaseDetDataset`'s arguments.
            `filter_cfg` takes `filter_empty_gt` and `min_size`.

    Raises:
        UserError: The data can't be used, or an option can't be honoured.
    """

    def __init__(
        self,
        data_root: PathLike | Sequence[PathLike] = '',
        split: str | None = None,
        lazy_init: bool = False,
        training_classes: Sequence[str] | None = None,
        one_of_several: bool = False,
        records: Split | None = None,
        hold_out: bool = True,
        **kwargs: Any,
    ) -> None:
        _install_patches()
        self.split = split
        self.training_classes = training_classes
        self.one_of_several = one_of_several
        self.hold_out = hold_out
        self._settled = records
        names = kwargs.keys() & DataOptions.options()
        self.options = DataOptions(**{name: kwargs.pop(name) for name in names})
        self._paths = data_root or ''
        root = os.fspath(self._paths) if isinstance(self._paths, str | os.PathLike) else ''
        self._image_prefix = (kwargs.get('data_prefix') or {}).get('img')
        kwargs['data_prefix'] = kwargs.get('data_prefix') or {}
        kwargs['serialize_data'] = False  # Workers share the columns as they are.
        super().__init__(data_root=root, lazy_init=True, **kwargs)
        self._refuse_unsupported()
        self.pipeline.transforms = [_own_version(step) for step in self.pipeline.transforms]
        if not lazy_init:
            self.full_init()

    def __setstate__(self, state: dict[str, Any]) -> None:
        _install_patches()  # A spawned worker starts without them.
        self.__dict__.update(state)

    def read(self) -> tuple[DataSet, str]:
        """The data behind this, and the name of the split that it serves."""
        options: dict[str, Any] = dict(self.options.given(), hold_out=self.hold_out)
        usual = 'val' if self.test_mode else 'train'
        if self.split or not self.ann_file:
            return load_data(self._paths, **options), self.split or usual
        images = self.options.images or (self.data_prefix['img'] if self._image_prefix else None)
        if not images and 'img' in self.data_prefix and self.ann_file.endswith('.json'):
            images = self.data_root  # Stock's meaning of an empty prefix.
        data = load_data(
            self.ann_file, whole=True, **{**options, 'images': images, 'val_data': None}
        )
        return data, ALL if ALL in data.splits else usual

    def load_data_list(self) -> list[int]:
        """Rows of the split's image table. `get_data_info` turns one into a dict."""
        data, name = self.read()
        if name not in data.logged:
            log_findings(data, data.findings, [name])
        problem = obstacle(data, name)
        if problem and not (self.test_mode and len(data.splits.get(name, ()))):
            raise UserError(problem)
        self.records = data.split(name) if self._settled is None else self._settled
        self._labels = self._match_classes(data, self.records)
        self._has_scores = bool((self.records.boxes.score < 1).any())
        self.unlabelled = self._unlabelled(data, name)
        ids = data.category_ids.get(data.given_name(name))
        if ids and not self.one_of_several:  # ConcatDataset wants the same metainfo in each.
            self._metainfo['category_ids'] = self._category_ids(ids)
        return list(range(len(self.records)))

    def filter_data(self) -> list[int]:
        if self.test_mode or not self.filter_cfg:
            return self.data_list
        small = self.records.images.size.min(1) < self.filter_cfg.get('min_size', 0)
        empty = self.records.count_by_image(self._labels[self.records.boxes.label] >= 0) == 0
        empty &= bool(self.filter_cfg.get('filter_empty_gt'))
        for which, why in ((small, 'are under min_size'), (empty, 'have no boxes')):
            if which.any():
                example = self.records.images.path[which][0]
                _warn(f'filter_cfg leaves out {which.sum():,} images that {why}, like {example}')
        return np.flatnonzero(~(small | empty)).tolist()

    @force_full_init
    def get_data_info(self, idx: int) -> dict:
        row = self.data_list[idx]
        images = self.records.images
        width, height = images.size[row].tolist()
        info = {
            'img_path': images.path[row],
            'img_id': images.id.item(row),
            'width': width,
            'height': height,
            'instances': self._instances(row),
            'sample_idx': idx if idx >= 0 else len(self) + idx,
        }
        return {**info, UNLABELLED: self.unlabelled[row]} if self.unlabelled[row] else info

    def prepare_data(self, idx: int) -> Any:
        try:
            return self.prepare(self.get_data_info(idx))
        except DamagedImage as error:
            # Of a very large split, only a sample was checked before the first step.
            if self.test_mode or self.records.images.opened[self.data_list[idx]]:
                raise
            _warn(f'Passed over an image. {error}')
            return None

    def prepare(self, info: dict) -> Any:
        """Run the pipeline on a dict like those of `get_data_info`."""
        truth = {key: info[key] for key in ('img_id', 'img_path', 'instances')}
        if self._has_scores:
            info[SCORED] = True
            info['instances'] = [
                {**box, 'bbox_label': label_with_score(box['bbox_label'], box['score'])}
                for box in info['instances']
            ]
        packed = self.pipeline(info)
        if info.get('no_data') is not None:  # The loader's mask, on which no box is kept.
            truth['no_data'] = info['no_data']
        if self.test_mode and packed and 'data_samples' in packed:
            samples = packed['data_samples']  # A list under test-time augmentation.
            for sample in samples if isinstance(samples, list) else [samples]:
                sample.set_metainfo(truth)
        return packed

    def _instances(self, row: int) -> list[dict]:
        boxes = self.records.boxes
        rows = self.records.rows_of(row)
        labels = self._labels[boxes.label[rows]]
        columns = (boxes.xyxy[rows], labels, boxes.kind[rows], boxes.area[rows], boxes.score[rows])
        instances = []
        for bbox, label, kind, area, score in zip(*(column.tolist() for column in columns)):
            width, height = bbox[2] - bbox[0], bbox[3] - bbox[1]
            if label >= 0 and (self.test_mode or min(width, height) >= THIN):
                instances.append(
                    {
                        'bbox': bbox,
                        'bbox_label': label,
                        'ignore_flag': int(kind != Kind.OBJECT),
                        'iscrowd': int(kind == Kind.CROWD),
                        'area': area if 0 < area < np.inf else width * height,
                        'score': score,
                    }
                )
        return instances

    def _match_classes(self, data: DataSet, split: Split) -> np.ndarray:
        """Settle `metainfo.classes`. Gives our label for each of the data's, or -1."""
        classes = self._metainfo.get('classes')
        # Stock's Runner gives no `training_classes`, so they are also left in the run's own hub.
        hub = MessageHub.get_current_instance()
        key = f'classes of {self.data_root}'
        if not classes and self.test_mode:
            classes = self.training_classes or (hub.get_info(key) if self.ann_file else None)
            if classes and (match_names(data.classes, classes) < 0).all():
                classes = None
        classes = [classes] if isinstance(classes, str) else classes or data.classes
        classes = self._metainfo['classes'] = tuple(map(str, classes))
        if self.ann_file and not self.test_mode:
            hub.update_info(key, classes, resumed=False)
        labels = match_names(data.classes, classes)
        counts = np.bincount(split.boxes.label, minlength=len(labels))
        lost = [data.classes[label] for label in np.flatnonzero((labels < 0) & (counts > 0))]
        absent = [classes[label] for label in np.setdiff1d(np.arange(len(classes)), labels)]
        # A subset is a choice. A name on each side that the other lacks is likelier a typo.
        may_lack = self.test_mode or self.one_of_several
        if lost and absent and (not may_lack or len(absent) == len(classes)):
            raise UserError(
                f'The model has the classes {absent[:20]}, which {data.path} lacks, and the data '
                f'has {lost[:20]}, which the model lacks. Classes are matched by name: use '
                "--rename OLD=NEW, correct metainfo.classes, or remove it to train on the data's."
            )
        if lost:
            count = counts[labels < 0].sum()
            _warn(f"{count:,} boxes are left out, as the model's classes lack {lost[:20]}")
        return labels

    def _unlabelled(self, data: DataSet, name: str) -> list[tuple[int, ...]]:
        """For each image, the labels of ours that its data set says nothing about."""
        images = self.records.images
        if self.options.fully_labelled or not (self.one_of_several or len(data.parts) > 1):
            return [()] * len(images.path)
        labelled = getattr(images, 'labelled', [data.labelled(name)] * len(images.path))
        every = set(range(len(self._metainfo['classes'])))
        rest = {own: tuple(sorted(every - set(self._labels[list(own)]))) for own in set(labelled)}
        return [rest[own] for own in labelled]

    def _category_ids(self, ids: dict[int, Any]) -> list:
        """The file's id for each of our labels, and an unused one where it lacks the class."""
        known = {int(self._labels[label]): id for label, id in ids.items()}
        spare = max((id for id in ids.values() if isinstance(id, int)), default=0) + 1
        return [known.get(label, spare + label) for label in range(len(self._metainfo['classes']))]

    def _refuse_unsupported(self) -> None:
        options = ('proposal_file', 'backend_args', 'return_classes')
        refused = [name for name in options if getattr(self, name)]
        refused += sorted(set(self.filter_cfg or ()) - {'filter_empty_gt', 'min_size'})
        for step in self.pipeline.transforms:
            if isinstance(step, LoadAnnotations) and (step.with_mask or step.with_seg):
                raise UserError(
                    'The config loads masks (with_mask or with_seg), but --data and RetinaDataset '
                    'read only boxes. Use a config with no mask head, or leave out --data and name '
                    "your files in the config's CocoDataset."
                )
        if refused:
            raise UserError(
                f'RetinaDataset reads boxes from local files, and cannot honour {refused[0]}. '
                'Remove it, or use a stock dataset.'
            )


def _install_patches() -> None:
    for patch in (concat_categories, label_scores, unlabelled_classes):
        patch.install()


def _own_version(step: Any) -> Any:
    """Ours in place of stock's loading and packing. A subclass of either stays."""
    if type(step) is LoadImageFromFile:
        return LoadOrientedImage(step.to_float32, step.color_type, step.imdecode_backend)
    if type(step) is PackDetInputs:
        return PackPlanes(step.meta_keys)
    return step


def _warn(text: str) -> None:
    print_log(text, logger='current', level=logging.WARNING)
