"""Settling a run's `Input`, and having its loaders follow it.

The config keeps it as `model_input`, so that the runner's hooks, a model file and a run from the
saved config all have the same one. Only the resize rule is left in the test pipeline's own steps.
"""

import copy
from collections.abc import Sequence
from typing import Any

from mmengine import Config, ConfigDict

from retina_plugin.config.lookup import datasets_of, dicts_in, inner_datasets, type_name, unshared
from retina_plugin.config.resizing import LOADERS, pipeline_for_testing, rule_of_pipeline
from retina_plugin.config.zoo import switch_hooks
from retina_plugin.data.samples import measures
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import READING, ExtraView, Input
from retina_plugin.runtime.images.resizing import RESIZES

_SIZE_KEYS = ('scale', 'img_scale', 'crop_size')
_LEAST_TO_TRAIN = 64  # Batch norm needs more than one cell at stride 32.
_VIEWS = 'ExtraViewsDataset'


def input_of(cfg: Any, *, strict: bool = False) -> Input:
    """The input of a config, or of the one in a model file. `strict` is `rule_of_pipeline`'s.

    What the test pipeline's loader says comes first: a user may write it there.
    """
    steps = pipeline_for_testing(cfg)
    loader: Any = next((step for step in steps if type_name(step) in LOADERS), {})
    settled = cfg.get('model_input') or {}
    rule = rule_of_pipeline(steps, strict=strict)
    size = rule.longer_side if rule and settled.get('size') else None
    reading = {name: loader.get(name, settled.get(name)) for name in READING}
    return Input(**reading, resize=rule, size=size, views=settled.get('views') or ())


def settle_for_training(cfg: Config, asked: Input) -> Input:
    """The config's own input but for what was `asked`, with a scaling if the images need one.

    Raises:
        UserError: Which bands to use is not settled, or the config can't be tiled.
    """
    chosen = input_of(cfg).changed(**asked.given())
    if chosen.tile and chosen.size:
        raise UserError("--tile uses each image's own resolution. Leave out --image-size.")
    if chosen.tile and chosen.tile < _LEAST_TO_TRAIN:
        raise UserError(f'Training needs a --tile of at least {_LEAST_TO_TRAIN} pixels.')
    scaling = measures.scaling_of(datasets_of(cfg, 'train'), datasets_of(cfg, 'val'), chosen.bands)
    chosen = chosen.changed(scaling=chosen.scaling or scaling)
    return _follow(cfg, chosen, ('train', 'val', 'test'), chosen.tile)


def settle_for_testing(cfg: Config, trained: Input, asked: Input) -> Input:
    """The input that a model was `trained` with, but for what was `asked`.

    A model that resizes images, as DeepForest's and those not trained by tiles do, has each tile
    resized too.
    """
    chosen = input_of(cfg).changed(**trained.given() | asked.given())
    resizes = trained.resize and trained.resize.scale
    return _follow(cfg, chosen, ('test',), chosen.tile if trained.tile and not resizes else None)


def _follow(cfg: Config, chosen: Input, stages: Sequence[str], unresized: int | None) -> Input:
    """Change these stages' loaders. Doing it again changes nothing more.

    Args:
        unresized: The tile, if it is seen at the image's own resolution.
    """
    cfg.model_input = chosen.given()
    if chosen.views:
        _use_own_loops(cfg, stages, 'A model with extra views')
    reading = chosen.given(READING)
    if not reading:
        return input_of(cfg)
    for stage in (stage for stage in stages if cfg.get(f'{stage}_dataloader')):
        # Configs often share one dict between val and test.
        cfg[f'{stage}_dataloader'] = copy.deepcopy(cfg[f'{stage}_dataloader'])
        loader = cfg[f'{stage}_dataloader']
        loader.dataset = dataset_for(loader.dataset, chosen, unresized)
        for dataset in datasets_of(cfg, stage) if stage != 'train' else ():
            dataset['metainfo'] = dict(dataset.get('metainfo') or {}, reading=reading)  # Reports'.
        if chosen.tile:
            _serve_tiles(cfg, stage)
    if cfg.get('test_pipeline'):
        steps = _with_loader(cfg.test_pipeline, chosen)
        cfg.test_pipeline = _at_own_resolution(steps, unresized) if unresized else steps
    for hook in switch_hooks(cfg) if 'train' in stages else ():
        if chosen.tile:
            raise UserError(f"--tile can't follow {type_name(hook)}. Take it out of custom_hooks.")
        hook['switch_pipeline'] = _with_loader(hook['switch_pipeline'], chosen)
    cfg.tta_pipeline = None  # The config's own would read whole images.
    if chosen.tile:
        _ignore_slivers(cfg)
    return input_of(cfg)


def follow_views(cfg: Config, views: Sequence[ExtraView]) -> None:
    """Make these the run's extra views, in place of any that it had.

    Raises:
        UserError: The config's loops or its training pipeline can't follow them.
    """
    before = input_of(cfg)
    chosen = before.changed(views=tuple(views))
    if not chosen.views and not before.views:
        return
    cfg.model_input = chosen.given()
    cfg.train_dataloader = copy.deepcopy(cfg.train_dataloader)
    cfg.train_dataloader.dataset = _with_views(cfg.train_dataloader.dataset, chosen)
    if chosen.views:
        if switch_hooks(cfg):
            raise UserError("Extra views can't follow a hook that switches the training pipeline.")
        _use_own_loops(cfg, ('val', 'test'), 'A model with extra views')
        _ignore_slivers(cfg)


def _with_views(dataset: Any, chosen: Input) -> Any:
    """A training set's config, with samples of this input's extra views and of no others."""
    if type_name(dataset) == _VIEWS:
        return _with_views(dataset['dataset'], chosen)
    if 'datasets' in dataset:
        parts = [_with_views(part, chosen) for part in dataset['datasets']]
        return ConfigDict(dataset, datasets=parts)
    if 'dataset' in dataset and type_name(dataset) != 'TiledDataset':
        if chosen.views and not chosen.tile and 'pipeline' in dataset:
            raise UserError(f"Extra views can't go through the pipeline of {type_name(dataset)}.")
        return ConfigDict(dataset, dataset=_with_views(dataset['dataset'], chosen))
    if not chosen.views:
        return dataset
    steps = _with_loader(inner_datasets(dataset)[0]['pipeline'], chosen)
    return ConfigDict(
        type=_VIEWS,
        dataset=dataset,
        views=chosen.given()['views'],
        resize=chosen.resize and chosen.resize.as_dict(),
        view_pipeline=unshared(_at_own_resolution(steps, chosen.views[0].tile)),
    )


def _ignore_slivers(cfg: Config) -> None:
    """What a window leaves of a box that it cuts would otherwise be background."""
    for part in dicts_in(cfg.model):
        if part.get('ignore_iof_thr') == -1:
            part['ignore_iof_thr'] = 0.5


def dataset_for(dataset: Any, chosen: Input, unresized: int | None = None) -> Any:
    """A dataset's config, changed to read this input. A `TiledDataset` serves its tiles."""
    dataset = ConfigDict(dataset)
    if type_name(dataset) == 'TiledDataset':  # In a saved config. Its split by area stays.
        again = dataset_for(dataset.pop('dataset'), chosen, unresized)
        return ConfigDict({**again, **dataset, 'tile': chosen.tile or dataset.get('tile')})
    if unresized and 'pipeline' in dataset:
        dataset.pipeline = _at_own_resolution(dataset.pipeline, unresized)
    if 'dataset' in dataset:
        dataset.dataset = dataset_for(dataset.dataset, chosen, unresized)
    elif 'datasets' in dataset:
        dataset.datasets = [dataset_for(part, chosen, unresized) for part in dataset.datasets]
    elif chosen.given(READING):
        dataset.pipeline = _with_loader(dataset.pipeline, chosen)
        if chosen.tile:
            served = measures.parted_by_area(dataset)
            return ConfigDict(type='TiledDataset', tile=chosen.tile, **served)
    return dataset


def _with_loader(steps: Sequence[Any], chosen: Input) -> list[Any]:
    if not steps or type_name(steps[0]) not in LOADERS:
        raise UserError('Tiles, bands and 16-bit images need LoadImageFromFile as the first step.')
    own = {key: value for key, value in steps[0].items() if key not in READING}
    return [dict(own, type='LoadOrientedImage', **chosen.given(('bands', 'scaling'))), *steps[1:]]


def _serve_tiles(cfg: Config, stage: str) -> None:
    loader = cfg[f'{stage}_dataloader']
    if stage == 'train':
        loader.sampler = dict(type='TileSampler')
        loader.batch_sampler = None  # Windows are all of one shape.
        return
    loader.update(num_workers=0, persistent_workers=False)  # The loop reads the tiles itself.
    _use_own_loops(cfg, [stage], '--tile')


def _use_own_loops(cfg: Config, stages: Sequence[str], needer: str) -> None:
    """Stock's loops look at an image once, whole."""
    for stage in stages:
        if stage == 'train' or not cfg.get(f'{stage}_dataloader'):
            continue
        name = f'{stage.title()}Loop'
        loop = cfg.get(f'{stage}_cfg') or {}
        if type_name(loop) not in ('', name, f'Unpadded{name}'):
            raise UserError(f'{needer} needs Unpadded{name} as {stage}_cfg, not {type_name(loop)}.')
        cfg[f'{stage}_cfg'] = {**loop, 'type': f'Unpadded{name}'}


def _at_own_resolution(steps: Sequence[Any], tile: int) -> list[Any]:
    """Without the steps that set a size. Those that vary it do so about the tile's own."""
    kept: list[Any] = []
    square = tile, tile
    pad = dict(type='Pad', size=square)
    for step in steps:
        kind = type_name(step)
        crops = kind == 'RandomCrop' and step.get('crop_type', 'absolute') == 'absolute'
        if kind == 'RandomView':
            kept.append({**step, 'scale': None, 'crop_size': tile})
        elif crops or kind.endswith('Mosaic') or (kind == 'RandomResize' and 'ratio_range' in step):
            # Padded first, or a window from a small image would be enlarged to the tile.
            kept += [] if pad in kept else [pad]
            kept.append({**step, **{key: square for key in _SIZE_KEYS if key in step}})
        elif kind == 'RandomChoice':
            choices = [_at_own_resolution(choice, tile) for choice in step['transforms']]
            kept.append({**step, 'transforms': choices})
        elif kind == 'Pad' and step.get('size'):
            kept.append({**step, 'size': square})
        elif kind not in (*RESIZES, 'RandomResize', 'RandomChoiceResize'):
            kept.append(step)
    return kept
