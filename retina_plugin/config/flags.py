"""Turning command-line flags into changes to a config."""

from collections.abc import Sequence
from typing import Any

from mmengine import Config, ConfigDict

from retina_plugin.config import schedule, zoo
from retina_plugin.config.evaluators import keep_own_evaluators
from retina_plugin.config.lookup import datasets_of, set_class_count, type_name, unshared
from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError
from retina_plugin.optional import require


def apply_data(
    cfg: Config, paths: Sequence[str], *, split: str | None = None, **options: Any
) -> None:
    """Point the loaders at a data set, and set classes, `num_classes` and evaluators from it.

    `options` are the fields of `DataOptions`. The test loader reads `split`, else test, else val.

    Raises:
        UserError: The data can't be read, or has no such split.
    """
    root = paths[0] if len(paths) == 1 else list(paths)
    data = load_data(root, **options)
    if split is None:
        split = next(name for name in ('test', 'val', *data.splits) if name in data.splits)
    elif split not in data.splits:
        names = ', '.join(data.splits)
        raise UserError(f'{data.path} has no split {split!r}. Its splits are {names}.')

    for stage, name in (('train', 'train'), ('val', 'val'), ('test', split)):
        loader = cfg.get(f'{stage}_dataloader')
        if loader is None:
            continue
        # Configs often share one dict between val and test.
        cfg[f'{stage}_dataloader'] = unshared(loader)
        loader = cfg[f'{stage}_dataloader']
        dataset = ConfigDict(
            type='RetinaDataset',
            data_root=root,
            split=name,
            **options,
            metainfo=dict(classes=list(data.classes)),
            pipeline=datasets_of(cfg, stage)[0]['pipeline'],
            test_mode=stage != 'train',
        )
        # A saved config's TiledDataset belongs to its own data, and is made again for this.
        while 'dataset' in loader['dataset'] and type_name(loader['dataset']) != 'TiledDataset':
            loader = loader['dataset']
        loader['dataset'] = dataset
        if stage != 'train':
            keep_own_evaluators(cfg, stage)
    set_class_count(cfg.model, len(data.classes))
    zoo.fit_to_boxes(cfg, len(data.classes))
    cfg.setdefault('fit_warmup', True)


def apply_classes(cfg: Config, classes: Sequence[str]) -> None:
    """Have the model and the test data use these classes, in this order."""
    set_class_count(cfg.model, len(classes))
    for dataset in datasets_of(cfg, 'test'):
        dataset['metainfo'] = dict(classes=list(classes))


def apply_epochs(cfg: Config, epochs: int) -> None:
    """Train for `epochs`, with each event of the schedule at the same share of the run."""
    loop = cfg.train_cfg
    in_steps = 'max_iters' in loop
    written = loop.max_iters if in_steps else loop.max_epochs
    if cfg.get('param_scheduler'):
        cfg.param_scheduler = schedule.stretch(
            cfg.param_scheduler, written, epochs, in_steps=in_steps
        )
    cfg.setdefault('fit_warmup', True)
    if not in_steps:
        loop.max_epochs = epochs
        zoo.stretch_last_stage(cfg, epochs / written)
        return
    cfg.train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=epochs, val_interval=1)
    cfg.merge_from_dict(
        {
            'default_hooks.checkpoint.by_epoch': True,
            'default_hooks.checkpoint.interval': 1,
            'log_processor.by_epoch': True,
        }
    )
    if type_name(cfg.train_dataloader.sampler) == 'InfiniteSampler':
        cfg.train_dataloader.sampler.type = 'DefaultSampler'


def apply_missing_labels(cfg: Config) -> None:
    """Have the head ignore likely objects that have no box, by the config's own score if any.

    Raises:
        UserError: The head is not ours.
    """
    head = cfg.model.get('bbox_head', {})
    if type_name(head) != 'PriorRetinaHead':
        raise UserError("--missing-labels needs model.bbox_head.type='PriorRetinaHead'.")
    head.ignore_background_above = head.get('ignore_background_above') or 0.25


def apply_empty(cfg: Config, folders: Sequence[str]) -> None:
    """Train on the images in these folders as background, with the config's own settings if any."""
    _set_hook(cfg, 'empty', 'EmptyImagesHook', folders=list(folders))


def apply_teacher(cfg: Config, checkpoint: str) -> None:
    """Distil that model file into the config's model, with the config's own settings if any."""
    _set_hook(cfg, 'teacher', 'TeacherHook', checkpoint=checkpoint)


def _set_hook(cfg: Config, name: str, kind: str, **settings: Any) -> None:
    hook = (cfg.get('default_hooks') or {}).get(name) or dict(type=kind)
    cfg.merge_from_dict({f'default_hooks.{name}': {**hook, **settings}})


def apply_amp(cfg: Config) -> None:
    """Turn on mixed precision, keeping the config's own choice of dtype and loss scale."""
    if 'Amp' not in type_name(cfg.optim_wrapper):
        cfg.optim_wrapper.type = 'GuardedAmpOptimWrapper'


def apply_no_amp(cfg: Config) -> None:
    """Train in float32, whatever the config and the device."""
    cfg.auto_amp = False
    if 'Amp' in type_name(cfg.optim_wrapper):
        cfg.optim_wrapper.type = 'GuardedOptimWrapper'
        for key in ('dtype', 'loss_scale', 'use_fsdp'):
            cfg.optim_wrapper.pop(key, None)


def apply_resume(cfg: Config, source: bool | str) -> None:
    """Carry on from that checkpoint or, given True or 'auto', from the newest."""
    if source not in (True, 'auto'):
        cfg.update(resume=True, load_from=source)
    elif cfg.runner_type == 'RetinaRunner':
        cfg.resume = 'auto'  # With no checkpoint yet, it starts from `load_from`.
    else:
        cfg.update(resume=True, load_from=None)


def apply_tensorboard(cfg: Config) -> None:
    """Log to TensorBoard as well.

    Raises:
        UserError: It is not installed.
    """
    require('tensorboard', '--tensorboard')
    visualizer = cfg.get('visualizer') or dict(type='DetLocalVisualizer')
    backends = list(visualizer.get('vis_backends') or ())
    if 'TensorboardVisBackend' not in map(type_name, backends):
        backends.append(dict(type='TensorboardVisBackend'))
    cfg.visualizer = {**visualizer, 'vis_backends': backends}


def apply_tta(cfg: Config) -> None:
    """Test with the config's `tta_model` and `tta_pipeline`, or else with a horizontal flip."""
    merge = dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
    wrapper = cfg.get('tta_model') or dict(type='DetTTAModel', tta_cfg=merge)
    keys = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor')
    flips = [dict(type='RandomFlip', prob=prob) for prob in (1.0, 0.0)]
    pack = [dict(type='PackDetInputs', meta_keys=(*keys, 'flip', 'flip_direction'))]
    for dataset in datasets_of(cfg, 'test'):
        steps = dataset['pipeline'][:-1]
        # Annotations are loaded after the flip, so that they stay in original pixels.
        labels = [[step] for step in steps if type_name(step) == 'LoadAnnotations']
        steps = [step for step in steps if type_name(step) != 'LoadAnnotations']
        flipped = [*steps, dict(type='TestTimeAug', transforms=[flips, *labels, pack])]
        dataset['pipeline'] = cfg.get('tta_pipeline') or flipped
    cfg.model = ConfigDict(**wrapper, module=cfg.model)
