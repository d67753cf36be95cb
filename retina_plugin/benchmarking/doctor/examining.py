"""Trying each device with the precision, the batch and the layout that `retina train` would use."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

import torch
from mmengine import Config, DefaultScope

from retina_plugin.about import VERSION
from retina_plugin.benchmarking import steps
from retina_plugin.benchmarking.costs import untrained
from retina_plugin.benchmarking.doctor import trials
from retina_plugin.benchmarking.doctor.diagnosis import DEFAULT, OURS, Device, Diagnosis
from retina_plugin.benchmarking.doctor.paces import COCO_IMAGES, COCO_SIZE, Pace, timed
from retina_plugin.benchmarking.doctor.trials import BOXES, CLASSES, Recipe, Size, copied_to
from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.compat import installation
from retina_plugin.compat.device import describe_device, use_device, why_no_gpu
from retina_plugin.engine.fitting.card import current_card
from retina_plugin.engine.fitting.choice import Choice, choose_for_card
from retina_plugin.engine.optim import precision_of
from retina_plugin.errors import UserError
from retina_plugin.ops.fast.focal_sum import has_kernel

_LIBRARIES = (
    *('torch', 'torchvision', 'triton', *installation.DISTRIBUTIONS),
    *('numpy', 'pillow', 'timm', 'onnx', 'rasterio', 'av'),
)
_CPU_SIZE = (192, 256)  # Of the main config's images. A CPU would take minutes at their real size.
_CPU_REPEATS = 2
_CARD_REPEATS = 3


def diagnose(main_cfg: Config, default_cfg: Config, stock_cfg: Config) -> Diagnosis:
    """Try the CPU and each NVIDIA GPU. Nothing is downloaded or written.

    Args:
        main_cfg, default_cfg: The main config and the default recipe, as `train` settles them.
    """
    devices = []
    notes = [why_no_gpu(), installation.advice(list(installation.clashes()))]
    names = ['cpu', *(f'cuda:{index}' for index in range(torch.cuda.device_count()))]
    with (
        warnings.catch_warnings(record=True) as caught,
        DefaultScope.overwrite_default_scope('mmdet'),
    ):
        main = Recipe(main_cfg)
        default = Recipe(default_cfg)
        stock = untrained(stock_cfg).train()
        stock.load_state_dict(main.shipped.state_dict())
        for name in names:
            try:
                with use_device(name):
                    devices.append(_examine(name, main, default, stock))
            except UserError as error:
                notes.append(str(error))
    notes += [str(warning.message) for warning in caught if 'Triton' in str(warning.message)]
    return Diagnosis(dict(_versions()), devices, [note for note in notes if note])


def _examine(device: str, main: Recipe, default: Recipe, stock: Any) -> Device:
    on_card = device != 'cpu'
    size = COCO_SIZE if on_card else _CPU_SIZE
    repeats = _CARD_REPEATS if on_card else _CPU_REPEATS
    window = default.cfg.model.backbone.window
    default_size = (window, window)
    main_choice = _choice_for(main, size)
    default_choice = _choice_for(default, default_size)

    results = []
    for precision in dict.fromkeys(['float32', main_choice.precision]):
        results.append(trials.try_loss(main, stock, device, precision, size, repeats))
        results.append(trials.try_assigner(main, stock, device, precision, size, repeats))
        results.append(trials.try_step('step', main, device, precision))
    results.append(trials.try_step(DEFAULT, default, device, default_choice.precision))

    contenders = [
        (OURS, main_choice, size, partial(_mmdet_step, main.shipped, main.cfg, True)),
        ('stock', main_choice, size, partial(_mmdet_step, stock, main.cfg, False)),
        ('torchvision', main_choice, size, partial(_torchvision_step, main.cfg)),
        (
            DEFAULT,
            default_choice,
            default_size,
            partial(_mmdet_step, default.shipped, default.cfg, True),
        ),
    ]
    paces = []
    for name, choice, image_size, make_step in contenders:
        pace = Pace(name, choice.precision, choice.batch_size, image_size)
        paces.append(timed(pace, partial(make_step, pace, device), repeats, on_card))
    return Device(
        name=device,
        description=describe_device(),
        fast_paths=_fast_paths(main, device),
        trials=results,
        paces=paces,
        choices=main_choice.notes,
        coco_epoch_hours=paces[0].coco_epoch_hours(),
    )


def _choice_for(recipe: Recipe, size: Size) -> Choice:
    """The batch and the precision in which the recipe would train on COCO, on the device in use."""
    cfg = recipe.cfg
    card = current_card()
    if card is None:
        return Choice(cfg.train_dataloader.batch_size, precision_of(cfg.optim_wrapper, 'cpu'))
    batch = synthetic_batch(2, size, BOXES, CLASSES)
    samples = [
        dict(inputs=image, data_samples=labels)
        for image, labels in zip(batch['inputs'], batch['data_samples'])
    ]
    return choose_for_card(cfg, recipe.shipped, card, samples, COCO_IMAGES)


def _mmdet_step(model: Any, cfg: Config, guarded: bool, pace: Pace, device: str) -> steps.Step:
    batch = synthetic_batch(pace.batch_size, pace.size, BOXES, CLASSES)
    model = copied_to(model, device)
    return steps.mmdet_step(model, cfg.optim_wrapper, batch, pace.precision, guarded)


def _torchvision_step(cfg: Config, pace: Pace, device: str) -> steps.Step:
    batch = synthetic_batch(pace.batch_size, pace.size, BOXES, CLASSES)
    model = steps.torchvision_detector(pace.size, CLASSES, cfg.model.backbone.depth)
    return steps.torchvision_step(model, batch, device, pace.precision)


def _fast_paths(main: Recipe, device: str) -> dict[str, bool]:
    on_card = device != 'cpu'
    kernel = has_kernel(torch.device(device))
    return {
        'channels-last': copied_to(main.shipped, device).trains_channels_last,
        'one-pass loss': kernel or not on_card,
        'Triton kernel': kernel,
        'folded batch norm': True,
        'packed levels in small batches': on_card,
        'sparse matching': not on_card,
        'sparse box subnet': not on_card,
    }


def _versions() -> Iterator[tuple[str, str]]:
    yield 'retina-plugin', VERSION
    yield 'Python', platform.python_version()
    yield platform.system(), platform.release()
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            yield name, metadata.version(name)
    if torch.version.cuda:
        yield 'CUDA', torch.version.cuda
