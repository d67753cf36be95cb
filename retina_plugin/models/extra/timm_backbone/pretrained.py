"""What a backbone's published weights are called, and the pixels that they were trained on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from retina_plugin.compat.hub_weights import settings_beside
from retina_plugin.errors import UserError

# Parts of the names in transformers' DINOv2, and what timm calls them.
_DINOV2_NAMES = {
    'embeddings.cls_token': 'cls_token',
    'embeddings.position_embeddings': 'pos_embed',
    'embeddings.patch_embeddings.projection': 'patch_embed.proj',
    'encoder.layer': 'blocks',
    'attention.attention.query': 'attn.qkv',
    'attention.output.dense': 'attn.proj',
    'layer_scale': 'ls',
    'lambda1': 'gamma',
    'layernorm': 'norm',
}


class Pixels(NamedTuple):
    """The mean and spread that are taken out of red, green and blue values from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any, white: float = 1) -> 'Pixels':
        """From one number or three for each. Raises UserError for anything else."""
        try:
            both = [torch.as_tensor(each).double().flatten().expand(3) for each in (mean, std)]
            if both[1].min() > 0:
                return cls(*(tuple(round(v / white, 6) for v in each.tolist()) for each in both))
        except (RuntimeError, TypeError, ValueError):
            pass
        raise UserError(f'mean={mean!r} and std={std!r} must be three numbers each, std above 0.')

    def rescaling_to(self, wanted: 'Pixels') -> Tensor:
        """The (2, 3) factors and shifts that turn these pixels into the `wanted` ones."""
        (mean, std), (new_mean, new_std) = torch.tensor(self), torch.tensor(wanted)
        return torch.stack([std / new_std, (mean - new_mean) / new_std])


IMAGENET = Pixels((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def pixels_of(name: str, source: str, weights: dict[str, Tensor], given: Pixels) -> Pixels:
    """What the weights at `source`, for the architecture `name`, were trained on.

    Args:
        given: What the config's preprocessor does. If the user changed that, it settles a doubt.

    Raises:
        UserError: Nothing shows it, and timm's weights for that architecture differ.
    """
    from timm.models import get_arch_pretrained_cfgs

    if is_metas(weights):
        return IMAGENET
    known = {tag: Pixels.of(c.mean, c.std) for tag, c in get_arch_pretrained_cfgs(name).items()}
    if published := known.get(source.removeprefix('hf://timm/')):
        return published
    beside = settings_beside(source)
    stated = beside.get('pretrained_cfg') or beside
    if beside.get('architecture') == name and 'mean' in stated:
        return Pixels.of(stated['mean'], stated.get('std'))
    if named := [tag for tag in known if tag in source and tag != name]:
        return known[max(named, key=len)]
    examples = {pixels: tag for tag, pixels in reversed(known.items())}
    if len(examples) == 1:
        return next(iter(examples))
    if given != IMAGENET or not examples:
        return given
    choices = ''.join(
        f'\n  model.backbone.mean="{list(mean)}" model.backbone.std="{list(std)}"   ({tag})'
        for (mean, std), tag in examples.items()
    )
    raise UserError(
        f"{source} does not say which pixel mean and spread it was trained with, and timm's {name} "
        f'weights differ. Put its config.json beside it, or give --cfg-options one of:{choices}'
    )


def is_metas(weights: dict[str, Tensor]) -> bool:
    """Whether these are DINOv2's weights under transformers' names."""
    return 'embeddings.position_embeddings' in weights and any('lambda1' in key for key in weights)


def as_timm(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """DINOv2's weights under timm's names, if they have transformers'. Others are unchanged."""
    if not is_metas(weights):
        return weights
    renamed = {}
    for name, value in weights.items():
        if '.query.' in name:
            parts = (name.replace('query', part) for part in ('query', 'key', 'value'))
            value = torch.cat([weights[part] for part in parts])
        for theirs, ours in _DINOV2_NAMES.items():
            name = name.replace(theirs, ours)
        renamed[name] = value
    return renamed
