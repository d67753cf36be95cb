"""Turning another library's checkpoint into a `model.pth`, or into weights to start from."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmengine.logging import print_log
from torch import Tensor

from retina_plugin.config.catalog import load_config
from retina_plugin.config.lookup import set_class_count
from retina_plugin.data.labels.text import tidy_name
from retina_plugin.errors import UserError
from retina_plugin.files import StrPath
from retina_plugin.modelfile import stored_config
from retina_plugin.modelfile.file import ModelFile, portable_config
from retina_plugin.modelfile.foreign import from_mmdet, from_torchvision, makers, public, shapes
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.modelfile.weights import classes_in, weights_in

_ASSUMED = "MMDetection, with no config that could be read, so the zoo's anchors are assumed"
_UNSAID = (
    "{} does not say how its batch norm was set up, and the wrong choice puts the network's "
    'features a few percent off.'
)


class Converted(NamedTuple):
    """Another library's checkpoint as a model file, whose classes may be unknown.

    Attributes:
        doubt: What the file leaves open, and had to be assumed.
    """

    file: ModelFile
    origin: str
    doubt: str | None


def open_weights(source: StrPath) -> dict[str, Any]:
    """A checkpoint to start training from, with MMDetection's names for its weights.

    Raises:
        UserError: It can't be fetched or read.
    """
    place = public.locate(source)
    checkpoint = open_checkpoint(place)
    if from_torchvision.renamed_weights(checkpoint):
        file, _, doubt = convert(checkpoint, place)
        if doubt:  # Training makes up for it, and scores the model as it really runs.
            advice = (
                'Training starts as for torchvision-coco. To choose, use `retina import` first.'
            )
            print_log(f'{doubt} {advice}', 'current', logging.WARNING)
        return dict(state_dict=file.state_dict, meta=dict(CLASSES=file.classes))
    if not classes_in(checkpoint) and 'state_dict' in checkpoint:
        weights = weights_in(checkpoint, place)
        if shapes.CLASS_LAYER[0] in weights and shapes.output_count(weights) == 80:
            checkpoint['meta'] = dict(CLASSES=public.known_classes(place, 80))
    return checkpoint


def convert(
    checkpoint: Mapping[str, Any],
    place: str,
    classes: Sequence[str] | None = None,
    config: StrPath | None = None,
    made_with: str | None = None,
) -> Converted:
    """Read another library's checkpoint. `made_with` is one of `MAKERS`, if it is known.

    Raises:
        UserError: It is not a RetinaNet that can be told from the file, or `classes` don't fit.
    """
    doubt, forest = None, None
    try:
        if weights := from_torchvision.renamed_weights(checkpoint):
            maker = makers.maker_of(checkpoint, place, made_with)
            origin = f"torchvision's RetinaNet v{1 + from_torchvision.is_v2(weights)}"
            own_names, forest = maker.classes, maker.forest
            origin += f', {forest}' if forest and not config else ''
            if not maker.has_epsilon and from_torchvision.epsilon_matters(weights):
                from_torchvision.allow_for_epsilon(weights)
                doubt = _UNSAID.format(place) if maker.has_epsilon is None else None
            stored = None if config else from_torchvision.config_of(weights, maker)
        elif made_with:
            raise UserError(f"--made-with is for torchvision's networks, and {place} holds none.")
        else:
            weights, own_names = weights_in(checkpoint, place), classes_in(checkpoint)
            stored, is_stated = (
                (None, True) if config else from_mmdet.config_of(checkpoint, weights, place)
            )
            origin = 'MMDetection' if is_stated else _ASSUMED
        outputs = shapes.output_count(weights)
    except UserError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f'{place} is not a RetinaNet as torchvision, DeepForest or MMDetection save one '
            f'({type(error).__name__}: {error}). For another backbone, give its config too.'
        ) from error
    stored = stored or portable_config(load_config(config or ''))
    stored_config.check(stored, place)
    if classes is None:
        classes = own_names if len(own_names) == outputs else public.known_classes(place, outputs)
    elif len(classes) != outputs:
        raise UserError(
            f'{place} has {outputs} outputs, and --classes has {len(classes)} names. Give one for '
            'each output, in order. Write N/A for one that is unused, such as the background.'
        )
    names = _keep_named_outputs(weights, [tidy_name(name) for name in classes]) if classes else []
    set_class_count(stored['model'], len(names) or outputs)
    thresholds = dict.fromkeys(names, forest.score_thresh) if forest else {}
    return Converted(ModelFile(weights, names, stored, thresholds), origin, doubt)


def _keep_named_outputs(weights: dict[str, Tensor], names: list[str]) -> list[str]:
    kept = [at for at, name in enumerate(names) if name not in public.PLACEHOLDERS]
    counts = Counter(names[at] for at in kept)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise UserError(f'{repeated[0]!r} is among the classes twice. Call unused outputs N/A.')
    if not kept or '' in counts:
        raise UserError('--classes needs at least one name besides N/A, and none may be empty.')
    for key in shapes.CLASS_LAYER:  # Rows run over anchors, and within each anchor over classes.
        weights[key] = weights[key].unflatten(0, (-1, len(names)))[:, kept].flatten(0, 1)
    return list(counts)
