"""Loading a checkpoint's weights into a model whose classes may differ from the checkpoint's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from retina_plugin.data.labels.classes import match_names
from retina_plugin.errors import UserError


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
            'Tensors that start afresh, being absent or of another shape': self.missing,
            'Tensors not used': self.unused,
        }
        return ' '.join(
            f'{title} ({len(names)}): {", ".join(names[:12])}{", .." * (len(names) > 12)}.'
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


def fit_weights(
    model: nn.Module, weights: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
) -> Transfer:
    """Fit weights trained on the classes `old` (empty if unknown) to a model of classes `new`.

    In the head's class layer, a class that both have keeps its rows. A new class keeps the bias
    that the model started with and gets zero weights, so that it scores exactly the prior.
    """
    own = model.state_dict()
    state, result = dict(weights), Transfer({})
    for layer in _class_layers(model, len(new)):
        keys = [f'{layer}.weight', f'{layer}.bias']
        if not all(key in state for key in keys):
            continue
        same_shape = state[keys[0]].shape == own[keys[0]].shape
        if same_shape and (len(old) != len(new) or list(old) == list(new)):
            continue
        anchors = len(own[keys[0]]) // len(new)
        fits = state[keys[0]].shape == (anchors * len(old), *own[keys[0]].shape[1:])
        if old and not fits:
            continue
        places = match_names(new, old).tolist()  # By the rule that matches the data's classes.
        for key, fresh in zip(keys, (torch.zeros_like(own[keys[0]]), own[keys[1]].clone())):
            # Rows run over anchors, and within each anchor over classes.
            rows = fresh.cpu().unflatten(0, (anchors, len(new)))
            for label, place in enumerate(places):
                if place >= 0:
                    rows[:, label] = state[key].unflatten(0, (anchors, len(old)))[:, place]
            state[key] = rows.flatten(0, 1)
        result.kept_classes = [name for name, at in zip(new, places) if at >= 0]
        result.new_classes = [name for name, at in zip(new, places) if at < 0]
    if len(old) == len(new) and not result.kept_classes:
        places = match_names(new, old).tolist()
        result.misplaced = [name for at, name in enumerate(new) if places[at] not in (at, -1)]
    result.state = {k: v for k, v in state.items() if k in own and v.shape == own[k].shape}
    result.missing = [k for k in own if k not in result.state and not _is_optional(k)]
    result.unused = [k for k in state if k not in own and not _is_optional(k)]
    fitted, given, needed = (sum(map(torch.numel, s.values())) for s in (result.state, state, own))
    result.share = fitted / max(1, min(given, needed))
    return result


def _is_optional(key: str) -> bool:
    # DDQ's first training step gives some of its head's layers a second name, in the decoder.
    skipped = 'data_preprocessor.', 'decoder.aux_reg_branches.'
    # A TimmBackbone that was saved with no `rescaling` was trained with none.
    return key.endswith(('num_batches_tracked', '.rescaling')) or key.startswith(skipped)


def _class_layers(model: nn.Module, count: int) -> list[str]:
    """The names of a dense head's last class convs, where it has one sigmoid output a class."""
    head = getattr(model, 'bbox_head', None)
    if head is None or not count or getattr(head, 'cls_out_channels', None) != count:
        return []
    return [
        f'bbox_head.{name}'
        for name, layer in head.named_modules()
        if name.partition('.')[0].endswith('_cls')
        and isinstance(layer, nn.Conv2d)
        and layer.out_channels % count == 0
    ]
