"""What a backbone's published weights are called, and the pixels that they were trained on."""

from pathlib import PurePath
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


class Normalisation(NamedTuple):
    """The mean and spread that are taken out of red, green and blue values from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any, white: float = 1) -> 'Normalisation':
        """Build one from a `mean` and a `std` of one or three numbers each, from 0 to `white`.

        Raises:
            UserError: `mean` or `std` has another form, or a `std` is not above 0.
        """
        problem = f'mean={mean!r} and std={std!r} must be three numbers each, std above 0.'
        try:
            normalisation = cls(_by_channel(mean, white), _by_channel(std, white))
        except (RuntimeError, TypeError, ValueError):
            raise UserError(problem) from None
        if not all(spread > 0 for spread in normalisation.std):
            raise UserError(problem)
        return normalisation

    def rescaling_to(self, wanted: 'Normalisation') -> Tensor:
        """The (2, 3) factors and shifts that turn pixels normalised this way into `wanted` ones."""
        mean = torch.tensor(self.mean)
        std = torch.tensor(self.std)
        wanted_mean = torch.tensor(wanted.mean)
        wanted_std = torch.tensor(wanted.std)
        factors = std / wanted_std
        shifts = (mean - wanted_mean) / wanted_std
        return torch.stack([factors, shifts])


IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def _by_channel(values: Any, white: float) -> tuple[float, ...]:
    """Three values from 0 to 1. They are rounded, so that 123.675 / 255 equals 0.485."""
    channels = torch.as_tensor(values).double().flatten().expand(3)
    return tuple(round(value / white, 6) for value in channels.tolist())


def normalisation_of(name: str, source: str, weights: dict[str, Tensor]) -> Normalisation:
    """The normalisation that the weights at `source` were trained with, by timm's configs.

    Args:
        name: The weights' architecture.

    Raises:
        UserError: The weights have no config, and timm's published weights for that architecture
            don't all share one normalisation.
    """
    from timm.models import get_arch_pretrained_cfgs

    by_tag = {
        tag: Normalisation.of(config.mean, config.std)
        for tag, config in get_arch_pretrained_cfgs(name).items()
    }
    tag = PurePath(source).name.removesuffix('.safetensors').removesuffix('.pth')
    # A file that is named after the architecture alone could hold any of its published weights.
    if tag in by_tag and tag != name:
        return by_tag[tag]

    # Weights from the transformers library have a config beside them that is not in timm's format.
    if not _has_transformers_names(weights):
        config = settings_beside(source)
        pixel_settings = config.get('pretrained_cfg') or config
        if config.get('architecture') == name and 'mean' in pixel_settings:
            return Normalisation.of(pixel_settings['mean'], pixel_settings.get('std'))

    example_tags: dict[Normalisation, str] = {}  # One tag for each distinct normalisation.
    for tag, normalisation in by_tag.items():
        example_tags.setdefault(normalisation, tag)
    if len(example_tags) == 1:
        return next(iter(example_tags))
    choices = ''.join(
        f'\n  model.backbone.mean="{list(mean)}" model.backbone.std="{list(std)}"   ({tag})'
        for (mean, std), tag in example_tags.items()
    )
    raise UserError(
        f"{source} does not say which pixel mean and spread it was trained with, and timm's {name} "
        f'weights differ. Put its config.json beside it, or give --cfg-options one of:{choices}'
    )


def with_timm_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename DINOv2's weights from the transformers library's names. Others are unchanged."""
    if not _has_transformers_names(weights):
        return weights
    renamed = {}
    for name, tensor in weights.items():
        if '.query.' in name:  # timm keeps all three projections in one tensor.
            key = weights[name.replace('query', 'key')]
            value = weights[name.replace('query', 'value')]
            tensor = torch.cat([tensor, key, value])
        timm_name = name
        for old_part, new_part in _DINOV2_NAMES.items():
            timm_name = timm_name.replace(old_part, new_part)
        renamed[timm_name] = tensor
    return renamed


def _has_transformers_names(weights: dict[str, Tensor]) -> bool:
    """Whether these are DINOv2's weights as the transformers library saves them."""
    has_layer_scales = any('lambda1' in name for name in weights)
    return has_layer_scales and 'embeddings.position_embeddings' in weights
