"""`TimmBackbone`: a network from timm, giving RetinaNet's three feature maps."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.logging import print_log
from mmengine.model import BaseModule
from torch import Tensor, nn

from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.errors import UserError
from retina_plugin.models.extra.timm_backbone.pretrained import (
    IMAGENET,
    Normalisation,
    normalisation_of,
    with_timm_names,
)
from retina_plugin.models.extra.timm_backbone.transformer import sharpen_attention, tapped_tokens
from retina_plugin.models.extra.timm_backbone.windows import Windows, shortfall

_STRIDES = [8, 16, 32]
_CELL_PX = _STRIDES[-1]  # The side in image pixels of a cell of the coarsest map.
_TOKEN_PX = 16  # The side in image pixels of a transformer's token, whatever its patch size.


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Feature maps at strides 8, 16 and 32. `out_channels` lists their widths, for the neck.

    A network with stages gives its last three. A plain vision transformer has only stride 16, so
    its tokens are pooled for stride 32, and enlarged and joined with a small convolutional stem's
    output for stride 8. A network that takes only one size, such as MaxViT, reads an image in
    overlapping windows of that size.

    Pixels are rescaled to the mean and spread that the starting weights were trained with. That
    `rescaling` is saved among the weights, so a trained model keeps its own under any config.

    Args:
        name: A timm architecture, such as 'convnext_tiny' or 'vit_small_patch14_dinov2'.
        trained_blocks: For a transformer, train only this many of its last blocks.
        tapped_blocks: For a transformer, the blocks whose output tokens are concatenated to make
            the maps. By default, only the last block.
        stem_channels: For a transformer, the width of each half of the stride 8 map.
        window: For a transformer, the side in pixels of the images that it trains on. It reads a
            larger image in overlapping windows of that side, as it is less exact at other sizes.
        reach: Replaces `window` as the side in pixels of the windows that a large image is read in.
            `window` is then only the training size. The position embedding is resized to `reach`,
            and each training image uses a random crop of it.
        mixed_channels: For a transformer, mix the joined tokens into this many, by a hidden layer.
        options: Further arguments of `timm.create_model`, such as `drop_path_rate`.
        init_cfg: `dict(type='Pretrained', checkpoint='hf://timm/NAME.TAG')`, or a local file.
            DINOv2's weights may also be Meta's own, such as 'hf://facebook/dinov2-small'.
        mean, std: The pixel normalisation that the starting weights were trained with, for values
            from 0 to 1. Needed only where timm does not know it.

    Raises:
        UserError: timm has no such network, or it lacks these strides, or a setting is invalid.
    """

    is_init: bool
    rescaling: Tensor

    def __init__(
        self,
        name: str,
        trained_blocks: int | None = None,
        tapped_blocks: Sequence[int] = (-1,),
        stem_channels: int = 64,
        window: int | None = None,
        options: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        reach: int | None = None,
        mixed_channels: int | None = None,
    ) -> None:
        super().__init__(init_cfg)
        import timm  # Not at the top of the file, because importing it takes a second.

        options = dict(options or {})
        _check_network(name, options)
        _check_window(window, reach)
        self.name = name
        self.window = window
        self.reach = None
        if window and reach:
            self.reach = max(reach, window)

        self._stated_normalisation = None
        if mean is not None or std is not None:
            self._stated_normalisation = Normalisation.of(mean, std)
        self._input_normalisation = IMAGENET
        self._input_is_rgb = True
        self.register_buffer('rescaling', _no_rescaling())

        # With this option, timm's Swin transformers take any size. The 'cr' variant lacks it.
        if name.startswith(('swin_', 'swinv2_')) and not name.startswith('swinv2_cr'):
            options.setdefault('strict_img_size', False)
        self.net: Any = timm.create_model(name, num_classes=0, **options)
        self.is_transformer = type(self.net) is timm.models.VisionTransformer
        if self.is_transformer:
            self._adapt_transformer(tapped_blocks, trained_blocks)
            self._add_pyramid_layers(stem_channels, mixed_channels)
            if options.get('patch_drop_rate'):  # It would leave holes in the feature maps.
                self._log_ignored('options.patch_drop_rate')
        elif trained_blocks is not None:
            raise UserError(f'trained_blocks is for plain vision transformers, not for {name}.')
        else:
            self._adapt_stages()
            self._fixed_cells = self._fixed_size_in_cells(options)
            # These are not refused, because a config may inherit them from a transformer's.
            if window:
                self._log_ignored('window')
            if reach:
                self._log_ignored('reach')
            if mixed_channels:
                self._log_ignored('mixed_channels')
            if tapped_blocks and list(tapped_blocks) != [-1]:  # [-1] is the default.
                self._log_ignored('tapped_blocks')

    def _log_ignored(self, setting: str) -> None:
        print_log(f"The backbone's {setting} has no effect on {self.name}.", 'current')

    def _adapt_stages(self) -> None:
        stages = list(getattr(self.net, 'feature_info', ()))
        last_stages = stages[-len(_STRIDES) :]
        strides = [stage['reduction'] for stage in last_stages]
        if strides != _STRIDES or not hasattr(self.net, 'forward_intermediates'):
            raise UserError(f'{self.name} does not give feature maps at strides {_STRIDES}.')
        self.out_channels = [stage['num_chs'] for stage in last_stages]
        # Distributed training refuses weights that are never used.
        self.net.prune_intermediate_layers(len(_STRIDES), prune_norm=True)

    def _fixed_size_in_cells(self, options: dict[str, Any]) -> tuple[int, int] | None:
        """The only input size that the network takes, in cells. None if it takes any size."""
        published = self.net.pretrained_cfg
        has_fixed_size = published.get('fixed_input_size') and options.get('strict_img_size', True)
        if not has_fixed_size:
            return None
        size = options.get('img_size', published['input_size'][1:])
        height, width = (size, size) if isinstance(size, int) else size
        if height % _CELL_PX != 0 or width % _CELL_PX != 0:
            raise UserError(f'{self.name} takes only {size} px, which {_CELL_PX} must divide.')
        return height // _CELL_PX, width // _CELL_PX

    def _adapt_transformer(self, tapped_blocks: Sequence[int], trained_blocks: int | None) -> None:
        depth = len(self.net.blocks)
        if not tapped_blocks or not all(-depth <= block < depth for block in tapped_blocks):
            raise UserError(f"tapped_blocks must be among {self.name}'s {depth} blocks.")
        self.tapped = sorted({block % depth for block in tapped_blocks})  # -1 is the last.
        self._tapped_channels = self.net.embed_dim * len(self.tapped)
        # This drops the blocks that come after the last tapped block.
        self.net.prune_intermediate_layers(self.tapped)

        if trained_blocks is not None:
            if trained_blocks < 0:
                raise UserError(
                    f'trained_blocks must be 0 or more, not {trained_blocks}. None trains them all.'
                )
            frozen_blocks = max(len(self.net.blocks) - trained_blocks, 0)
            self.net.requires_grad_(False)
            self.net.blocks[frozen_blocks:].requires_grad_(True)
        if self.window and self.reach:
            patches = (self.window // _TOKEN_PX) ** 2
            sharpen_attention(self.net, self.name, patches + self.net.num_prefix_tokens)

    def _add_pyramid_layers(self, stem_channels: int, mixed_channels: int | None) -> None:
        """The layers that make three maps from a transformer's tokens."""
        token_channels = self._tapped_channels
        self.mix = nn.Sequential()
        if mixed_channels:
            conv = nn.Conv2d(token_channels, mixed_channels, 1, bias=False)
            self.mix.extend([conv, nn.BatchNorm2d(mixed_channels), nn.GELU()])
            token_channels = mixed_channels
        self.enlarge = nn.ConvTranspose2d(token_channels, stem_channels, 2, stride=2)
        # A module, not a function, so that `fast/layout.py` can see that it has no padding.
        self.pool = nn.AvgPool2d(2)
        self.stem = nn.Sequential()
        widths = [3, stem_channels // 4, stem_channels // 2, stem_channels]
        for in_channels, out_channels in pairwise(widths):
            conv = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
            self.stem.extend([conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)])
        self.out_channels = [2 * stem_channels, token_channels, token_channels]

    def set_input_normalisation(self, preprocessor: Any) -> None:
        """Record the preprocessor's mean, std and channel order. Call it before `init_weights`.

        Without this call, images are taken to be RGB with ImageNet's mean and std.
        """
        mean = getattr(preprocessor, 'mean', 0)
        std = getattr(preprocessor, 'std', 1)
        self._input_normalisation = Normalisation.of(mean, std, white=255)
        # Images are loaded as BGR, and this says whether the preprocessor swaps the channels.
        self._input_is_rgb = getattr(preprocessor, '_channel_conversion', True)

    def init_weights(self) -> None:
        """Load the checkpoint that `init_cfg` names. It must hold every weight of the network."""
        source = (self.init_cfg or {}).get('checkpoint')
        if source and not self.is_init:
            self._load_pretrained(source)
        self.is_init = True

    def _load_pretrained(self, source: str) -> None:
        checkpoint = load_checkpoint(source)
        published = checkpoint.get('state_dict', checkpoint)
        weights = with_timm_names(published)
        needed = self.net.state_dict()
        misfits = [
            key for key in needed if key not in weights or weights[key].shape != needed[key].shape
        ]
        if misfits:
            raise UserError(
                f"{source} does not hold timm's weights for {self.name}: {len(misfits)} tensors "
                f'are missing or of another shape, such as {misfits[0]}.'
            )
        if not self._input_is_rgb:
            raise UserError(
                f'{source} was trained on RGB. Set model.data_preprocessor.bgr_to_rgb=True.'
            )
        wanted = self._stated_normalisation or normalisation_of(self.name, source, published)
        self.rescaling.copy_(self._input_normalisation.rescaling_to(wanted))
        self.net.load_state_dict({key: weights[key] for key in needed})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Load a state dict. If it has no `rescaling`, the backbone was trained without one."""
        holds_this_backbone = any(key.startswith(f'{prefix}net.') for key in state)
        if holds_this_backbone:
            state.setdefault(f'{prefix}rescaling', _no_rescaling())
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The maps of (B, 3, H, W) images whose sides are multiples of 32."""
        rescaling = self.rescaling[:, :, None, None].to(images.dtype)  # (2, 3, 1, 1)
        factors, shifts = rescaling
        images = images * factors + shifts
        if self.is_transformer:
            return self._transformer_maps(images)
        if self._fixed_cells:
            return self._stage_maps_by_windows(images, self._fixed_cells)
        return self._stage_maps(images)

    def _stage_maps(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = self.net.forward_intermediates(images, len(_STRIDES), intermediates_only=True)
        return tuple(maps)

    def _stage_maps_by_windows(self, images: Tensor, window: tuple[int, int]) -> tuple[Tensor, ...]:
        window_rows, window_columns = window
        rows = images.shape[2] // _CELL_PX
        columns = images.shape[3] // _CELL_PX

        # An image that is smaller than the window is padded, below and on the right.
        added_rows = shortfall(rows, window_rows)
        added_columns = shortfall(columns, window_columns)
        padded = F.pad(images, (0, added_columns * _CELL_PX, 0, added_rows * _CELL_PX))

        windows = Windows((rows + added_rows, columns + added_columns), window, images.device)
        crops = windows.cut(padded, per_cell=_CELL_PX)
        # The crops have this shape already, but an exported graph must be told that it is fixed.
        crops = crops.reshape(-1, 3, window_rows * _CELL_PX, window_columns * _CELL_PX)

        maps = []
        for crop_maps, channels, stride in zip(
            self._stage_maps(crops), self.out_channels, _STRIDES
        ):
            per_cell = _CELL_PX // stride
            joined = windows.join(crop_maps, channels, per_cell)
            without_padding = joined[..., : rows * per_cell, : columns * per_cell]
            maps.append(without_padding)
        return tuple(maps)

    def _transformer_maps(self, images: Tensor) -> tuple[Tensor, ...]:
        stride_16 = self.mix(self._token_map(images))
        stride_8 = torch.cat([self.stem(images), self.enlarge(stride_16)], dim=1)
        stride_32 = self.pool(stride_16)
        return stride_8, stride_16, stride_32

    def _token_map(self, images: Tensor) -> Tensor:
        """The tapped blocks' tokens, as a (B, C, H / 16, W / 16) map."""
        rows = images.shape[2] // _TOKEN_PX
        columns = images.shape[3] // _TOKEN_PX
        # Resized so that 16 px of the image fill one patch, which is 14 px for DINOv2.
        patch_height, patch_width = self.net.patch_embed.patch_size
        resized = F.interpolate(
            images, (rows * patch_height, columns * patch_width), mode='bilinear'
        )
        patches = self.net.patch_embed.proj(resized)
        if self.window is None:
            return tapped_tokens(self.net, patches, self.tapped, max_side_tokens=None)

        # The image is read in pieces of `reach` pixels a side if that is set, and else of `window`.
        if self.reach:
            side = self.reach // _TOKEN_PX
            max_side_tokens = side
        else:
            side = self.window // _TOKEN_PX
            max_side_tokens = None
        windows = Windows((rows, columns), (side, side), patches.device)
        tokens = tapped_tokens(self.net, windows.cut(patches), self.tapped, max_side_tokens)
        return windows.join(tokens, self._tapped_channels)


def _no_rescaling() -> Tensor:
    factors = torch.ones(3)
    shifts = torch.zeros(3)
    return torch.stack([factors, shifts])


def _check_network(name: str, options: dict[str, Any]) -> None:
    """Refuse a name or an option that would make timm open a file or a URL.

    Both can come from a model file, which must not be able to cause that.
    """
    import timm

    if not name.isidentifier() or not timm.is_model(name):
        raise UserError(
            f'timm has no architecture {name!r}. `timm.list_models()` lists them. The '
            "weights' tag, after the full stop, belongs in init_cfg.checkpoint."
        )
    for key in options:
        if key.startswith(('pretrained', 'checkpoint')):
            raise UserError(f'Give the weights in init_cfg, not in options.{key}.')


def _check_window(window: Any, reach: Any) -> None:
    least = 2 * _TOKEN_PX
    if window is not None and (type(window) is not int or window < least):
        raise UserError(f'window must be None or at least {least} px, not {window!r}.')
    if reach is None:
        return
    if window is None or type(reach) is not int or reach <= 0:
        raise UserError(f'reach must be None or, with a window, some pixels, not {reach!r}.')
