"""Loading a checkpoint's weights into a model whose classes may differ from the checkpoint's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from retina_plugin.data.labels.classes import match_names
from retina_plugin.errors import UserError
from retina_plugin.modelfile.class_rows import ClassLayer, class_layers


def weights_in(checkpoint: Mapping[str, Any], source: str) -> dict[str, Tensor]:
    """The tensors of a checkpoint or a bare state dict.

    Raises:
        UserError: It holds none.
    """
    state = checkpoint.get('state_dict', checkpoint)
    items = state.items() if isinstance(state, Mapping) else ()
    weights = {str(k).removeprefix('module.'): v for k, v in items if isinstance(v, Tensor)}
    if not weights:
        raise UserError(f'{source} holds no weights: it has no state_dict.')
    return weights


def classes_in(checkpoint: Mapping[str, Any]) -> list[str]:
    """A checkpoint's class names, from wherever MMDetection 3 or 2 put them. May be empty."""
    meta = checkpoint.get('meta') or {}
    for place in (meta.get('dataset_meta') or {}, meta):
        if names := place.get('classes') or place.get('CLASSES'):
            return [names] if isinstance(names, str) else [str(name) for name in names]
    return []


@dataclass
class Transfer:
    """A checkpoint's weights, fitted to a model."""

    state: dict[str, Tensor]  # Ready for `load_state_dict(strict=False)`.
    missing: list[str] = field(default_factory=list)  # Absent, or of another shape.
    unused: list[str] = field(default_factory=list)
    kept_classes: list[str] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)  # Classes left in another class's rows.
    share: float = 1.0  # Of the checkpoint's numbers, or of the model's if it has fewer, that fit.

    def describe(self) -> str:
        """What was done besides copying, for the log."""
        lists = {
            'Classes that keep their trained rows': self.kept_classes,
            'New classes, which start at the prior': self.new_classes,
            "Classes that start from another's rows, as this head is unknown": self.misplaced,
            'Tensors that start afresh, being absent or of another shape': self.missing,
            'Tensors not used': self.unused,
        }
        return ' '.join(
            f'{title} ({len(names)}): {_first_few(names)}.'
            for title, names in lists.items()
            if names
        )

    def require_useful(self, source: str) -> None:
        """Raise a UserError if so little fits that training would start from next to nothing."""
        if not self.state:
            raise UserError(
                f'No tensor in {source} fits this model. For ImageNet weights, use '
                f'--cfg-options model.backbone.init_cfg.checkpoint={source}'
            )
        if self.share < 0.5:
            raise UserError(
                f'{source} holds another network than the config: only {self.share:.0%} of it '
                "fits. Leave out the config to train the file's own network."
            )

    def require_whole(self, source: str) -> None:
        """Raise a UserError unless the checkpoint is a trained copy of this very model."""
        if self.new_classes:
            raise UserError(
                f'{source} was not trained on these classes: {", ".join(self.new_classes[:8])}. '
                'Give the data that it was trained for.'
            )
        if self.misplaced:
            raise UserError(
                f'{source} has its classes in another order than the data, such as '
                f"{self.misplaced[0]}. Put metainfo.classes in the model's order, or use --data."
            )
        if wrong := self.missing or self.unused:
            raise UserError(
                f'{source} does not fit the model in the config: {len(self.missing)} tensors are '
                f'missing or of another shape and {len(self.unused)} are left over, such as '
                f'{wrong[0]}. Give the config and --cfg-options that it was trained with.'
            )


def _first_few(names: Sequence[str]) -> str:
    return ', '.join(names if len(names) <= 12 else [*names[:12], '..'])


def fit_weights(
    model: nn.Module, weights: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
) -> Transfer:
    """Fit weights trained on the classes `old` (empty if unknown) to a model of classes `new`.

    In each layer that has rows for each class, a class that both have keeps its rows. A new class
    keeps the bias that the model started with and gets zero weights, so that in a dense head it
    scores exactly the prior.
    """
    own = model.state_dict()
    state = dict(weights)
    result = Transfer({})
    places = match_names(new, old).tolist()  # By the rule that matches the data's classes.
    for layer in class_layers(model, len(new)):
        if rearranged := _rearranged(layer, weights, own, old, new, places):
            state.update(rearranged)
            result.kept_classes = [name for name, at in zip(new, places) if at >= 0]
            result.new_classes = [name for name, at in zip(new, places) if at < 0]
    if len(old) == len(new) and not result.kept_classes:
        result.misplaced = [name for at, name in enumerate(new) if places[at] not in (at, -1)]

    result.state = {
        key: value for key, value in state.items() if key in own and value.shape == own[key].shape
    }
    result.missing = [key for key in own if key not in result.state and not _is_optional(key)]
    result.unused = [key for key in state if key not in own and not _is_optional(key)]
    result.share = _numbers_in(result.state) / max(1, min(_numbers_in(state), _numbers_in(own)))
    return result


def _rearranged(
    layer: ClassLayer,
    weights: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    old: Sequence[str],
    new: Sequence[str],
    places: Sequence[int],
) -> dict[str, Tensor]:
    """The layer's tensors for the new classes. Nothing, if they need no change or can't fit."""
    weight = f'{layer.name}.weight'
    bias = f'{layer.name}.bias'
    if weight not in weights or (bias in own and bias not in weights):
        return {}
    same_shape = weights[weight].shape == own[weight].shape
    if same_shape and (len(old) != len(new) or list(old) == list(new)):
        return {}
    if old and weights[weight].shape != (layer.rows_for(len(old)), *own[weight].shape[1:]):
        return {}
    # A softmax layer's rows may be normalised, so they can't start at zero.
    fresh = {weight: own[weight] if layer.background else torch.zeros_like(own[weight])}
    if bias in own:
        fresh[bias] = own[bias]
    return {
        key: layer.by_name(weights[key], tensor, places) if old else tensor.cpu().clone()
        for key, tensor in fresh.items()
    }


def _numbers_in(state: Mapping[str, Tensor]) -> int:
    return sum(map(torch.numel, state.values()))


def _is_optional(key: str) -> bool:
    # DDQ's first training step gives some of its head's layers a second name, in the decoder.
    skipped = 'data_preprocessor.', 'decoder.aux_reg_branches.'
    # A TimmBackbone that was saved with no `rescaling` was trained with none.
    return key.endswith(('num_batches_tracked', '.rescaling')) or key.startswith(skipped)
