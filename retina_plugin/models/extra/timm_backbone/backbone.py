"""`TimmBackbone`: a network from timm, giving RetinaNet's three feature maps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.errors import UserError
from retina_plugin.models.extra.timm_backbone.pretrained import IMAGENET, Pixels, as_timm, pixels_of
from retina_plugin.models.extra.timm_backbone.windows import Windows

_STRIDES = [8, 16, 32]
_CELL = _STRIDES[-1]
_TOKEN = 16  # Image pixels to a transformer's token, whatever its patch size.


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
        tapped_blocks: For a transformer, the blocks whose tokens are joined. By default the last.
        stem_channels: For a transformer, the width of each half of the stride 8 map.
        window: For a transformer, the side in pixels of the images that it trains on. It reads a
            larger image in overlapping windows of that side, as it is less exact at other sizes.
        reach: With a `window`, read up to this many pixels a side in one piece. Positions are then
            laid out over that side, and each training image takes a random part of them.
        mixed_channels: For a transformer, mix the joined tokens into this many, by a hidden layer.
        options: Further arguments of `timm.create_model`, such as `drop_path_rate`.
        init_cfg: `dict(type='Pretrained', checkpoint='hf://timm/NAME.TAG')`, or a local file.
            DINOv2's weights may also be Meta's own, such as 'hf://facebook/dinov2-small'.
        mean, std: What those weights were trained with, for values from 0 to 1, if nothing says.

    Raises:
        UserError: timm is not installed, or has no such network that can serve.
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
        import timm  # Here, as it takes a second.

        if not (name.isidentifier() and timm.is_model(name)):
            raise UserError(
                f'timm has no architecture {name!r}. `timm.list_models()` lists them. The '
                "weights' tag, after the full stop, belongs in init_cfg.checkpoint."
            )
        # A model file may name these options, and must not make timm open a file or a URL.
        if fetching := [key for key in options or () if key.startswith(('pretrained', 'check'))]:
            raise UserError(f'Give the weights in init_cfg, not in options.{fetching[0]}.')
        if window is not None and not (type(window) is int and window >= 2 * _TOKEN):
            raise UserError(f'window must be None or at least {2 * _TOKEN} px, not {window!r}.')
        if reach is not None and not (window and type(reach) is int and reach > 0):
            raise UserError(f'reach must be None or, with a window, some pixels, not {reach!r}.')
        self.name, self.window = name, window
        self.reach = max(reach, window) if reach and window else None
        self._stated = None if mean is None and std is None else Pixels.of(mean, std)
        self._given, self._is_rgb = IMAGENET, True
        self.register_buffer('rescaling', IMAGENET.rescaling_to(IMAGENET))
        options = dict(options or {})
        if name.startswith(('swin_', 'swinv2_')) and not name.startswith('swinv2_cr'):
            options.setdefault('strict_img_size', False)
        self.net: Any = timm.create_model(name, num_classes=0, **options)
        self.is_transformer = type(self.net) is timm.models.VisionTransformer
        if self.is_transformer:
            self._adapt_transformer(trained_blocks, tapped_blocks, stem_channels, mixed_channels)
        elif trained_blocks is not None:
            raise UserError(f'trained_blocks is for plain vision transformers, not for {name}.')
        else:
            self._adapt_stages(options)

    def _adapt_stages(self, options: dict[str, Any]) -> None:
        last = list(getattr(self.net, 'feature_info', ()))[-3:]
        strides = [stage['reduction'] for stage in last]
        if strides != _STRIDES or not hasattr(self.net, 'forward_intermediates'):
            raise UserError(f'{self.name} does not give feature maps at strides {_STRIDES}.')
        self.out_channels = [stage['num_chs'] for stage in last]
        self.net.prune_intermediate_layers(3, prune_norm=True)  # DDP refuses unused weights.
        self._only_size: tuple[int, int] | None = None  # In cells of the coarsest map.
        published = self.net.pretrained_cfg
        if published.get('fixed_input_size') and options.get('strict_img_size', True):
            size = options.get('img_size', published['input_size'][1:])
            height, width = (size, size) if isinstance(size, int) else size
            if height % _CELL or width % _CELL:
                raise UserError(f'{self.name} takes only {size} px, which {_CELL} must divide.')
            self._only_size = height // _CELL, width // _CELL

    def _adapt_transformer(
        self, trained: int | None, tapped: Sequence[int], width: int, mixed: int | None
    ) -> None:
        depth = len(self.net.blocks)
        if not tapped or not all(-depth <= block < depth for block in tapped):
            raise UserError(f"tapped_blocks must be among {self.name}'s {depth} blocks.")
        self.tapped = sorted({block % depth for block in tapped})
        self.net.prune_intermediate_layers(self.tapped)
        if trained is not None:
            self.net.requires_grad_(False)
            self.net.blocks[max(0, len(self.net.blocks) - trained) :].requires_grad_(True)
        if self.reach and self.window:
            self._sharpen((self.window // _TOKEN) ** 2 + self.net.num_prefix_tokens)
        self._joined, self.mix = self.net.embed_dim * len(self.tapped), nn.Sequential()
        if mixed:
            conv = nn.Conv2d(self._joined, mixed, 1, bias=False)
            self.mix.extend([conv, nn.BatchNorm2d(mixed), nn.GELU()])
        tokens = mixed or self._joined
        self.out_channels = [2 * width, tokens, tokens]
        self.enlarge = nn.ConvTranspose2d(tokens, width, 2, stride=2)
        self.stem = nn.Sequential()
        for before, after in ((3, width // 4), (width // 4, width // 2), (width // 2, width)):
            conv = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
            self.stem.extend([conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True)])

    def _sharpen(self, usual: int) -> None:
        for block in self.net.blocks:
            if type(getattr(getattr(block, 'attn', None), 'q_norm', None)) is not nn.Identity:
                raise UserError(f"{self.name}'s attention does not suit reach. Set it to None.")
            block.attn.q_norm = _Sharpening(usual)

    def follow(self, preprocessor: Any) -> None:
        """Be told, before `init_weights`, what is done to images. ImageNet's way is assumed."""
        mean, std = getattr(preprocessor, 'mean', 0), getattr(preprocessor, 'std', 1)
        self._given = Pixels.of(mean, std, white=255)
        self._is_rgb = getattr(preprocessor, '_channel_conversion', True)

    def init_weights(self) -> None:
        """Load the weights that `init_cfg` names, all of which must be there."""
        source = (self.init_cfg or {}).get('checkpoint')
        if source and not self.is_init:
            given = load_checkpoint(source)
            published = given.get('state_dict', given)
            given, own = as_timm(published), self.net.state_dict()
            if wrong := [k for k in own if k not in given or given[k].shape != own[k].shape]:
                raise UserError(
                    f"{source} does not hold timm's weights for {self.name}: {len(wrong)} tensors "
                    f'are missing or of another shape, such as {wrong[0]}.'
                )
            if not self._is_rgb:
                raise UserError(
                    f'{source} was trained on RGB. Set model.data_preprocessor.bgr_to_rgb=True.'
                )
            wanted = self._stated or pixels_of(self.name, source, published, self._given)
            self.rescaling.copy_(self._given.rescaling_to(wanted))
            self.net.load_state_dict({key: given[key] for key in own})
        self.is_init = True

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        if any(key.startswith(f'{prefix}net.') for key in state):  # With none, it trained on none.
            state.setdefault(f'{prefix}rescaling', IMAGENET.rescaling_to(IMAGENET))
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The maps of (B, 3, H, W) images whose sides are multiples of 32."""
        factors, shifts = self.rescaling[:, :, None, None].to(images.dtype)
        images = images * factors + shifts
        if not self.is_transformer:
            size = self._only_size
            return self._stages_by_windows(images, size) if size else self._stages(images)
        tokens = self.mix(self._token_map(images))
        fine = torch.cat([self.stem(images), self.enlarge(tokens)], dim=1)
        return fine, tokens, F.avg_pool2d(tokens, 2)

    def _stages(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.net.forward_intermediates(images, 3, intermediates_only=True))

    def _stages_by_windows(self, images: Tensor, size: tuple[int, int]) -> tuple[Tensor, ...]:
        rows, columns = images.shape[2] // _CELL, images.shape[3] // _CELL
        # `max` would be fixed in an exported graph.
        below, right = (torch.arange(n)[has:].shape[0] for n, has in zip(size, (rows, columns)))
        windows = Windows((rows + below, columns + right), size, images.device)
        padded = F.pad(images, (0, right * _CELL, 0, below * _CELL))
        cut = windows.cut(padded, _CELL).reshape(-1, 3, size[0] * _CELL, size[1] * _CELL)
        details = [_CELL // stride for stride in _STRIDES]
        return tuple(
            windows.join(x, width, detail)[..., : rows * detail, : columns * detail]
            for x, width, detail in zip(self._stages(cut), self.out_channels, details)
        )

    def _token_map(self, images: Tensor) -> Tensor:
        """(B, C, H / 16, W / 16)."""
        embed = self.net.patch_embed
        rows, columns = images.shape[2] // _TOKEN, images.shape[3] // _TOKEN
        size = rows * embed.patch_size[0], columns * embed.patch_size[1]
        x = embed.proj(F.interpolate(images, size, mode='bilinear'))
        if self.window is None:
            return self._attend(x)
        side = (self.reach or self.window) // _TOKEN
        windows = Windows((rows, columns), (side, side), x.device)
        return windows.join(self._attend(windows.cut(x)), self._joined)

    def _attend(self, x: Tensor) -> Tensor:
        """The tapped blocks' tokens for a map of patches. timm's own way can't be exported."""
        net, embed, (rows, columns) = self.net, self.net.patch_embed, x.shape[2:]
        x = embed.norm(x.flatten(2).transpose(1, 2))
        prefix = torch.cat(
            [x.new_zeros(1, 0, net.embed_dim)]
            + [token for token in (net.cls_token, net.reg_token) if token is not None],
            dim=1,
        )
        if net.pos_embed is not None:
            skipped = 0 if net.no_embed_class else net.num_prefix_tokens
            grid = net.pos_embed[:, skipped:].transpose(1, 2).unflatten(2, embed.grid_size)
            x = x + self._positions(grid, len(x) if self.training else 1, rows, columns)
            prefix = prefix + net.pos_embed[:, :skipped] if skipped else prefix
        x = net.norm_pre(torch.cat([prefix.expand(x.shape[0], -1, -1), x], dim=1))
        taps = []
        for index, block in enumerate(net.blocks):
            x = block(x)
            if index in self.tapped:
                taps.append(net.norm(x[:, net.num_prefix_tokens :]))
        tokens = torch.cat(taps, dim=2)
        return tokens.reshape(-1, rows, columns, self._joined).permute(0, 3, 1, 2)

    def _positions(self, grid: Tensor, images: int, rows: int, columns: int) -> Tensor:
        """(images or 1, rows * columns, C), from the (1, C, H, W) embedding that was published."""
        if self.reach is None:
            return F.interpolate(grid, (rows, columns), mode='bicubic').flatten(2).transpose(1, 2)
        side = self.reach // _TOKEN
        table = F.interpolate(grid, (side, side), mode='bicubic')[0].flatten(1).T

        def run_of(length: int) -> Tensor:
            places = torch.arange(length, device=grid.device)[None]
            if self.training:
                return places + torch.randint(side - length + 1, (images, 1), device=grid.device)
            return places + (side - 1 - places[:, -1:]).div(2, rounding_mode='trunc')

        cells = run_of(rows)[:, :, None] * side + run_of(columns)[:, None]
        return F.embedding(cells.flatten(1), table)


class _Sharpening(nn.Module):
    """Scales queries, so that attention over more tokens than in training is no more diffuse."""

    def __init__(self, usual: int) -> None:
        super().__init__()
        self.usual = usual

    def forward(self, queries: Tensor) -> Tensor:
        tokens = torch.ones(queries.shape[2], device=queries.device).sum()  # Exportable.
        return queries * (tokens.log() / math.log(self.usual)).sqrt()
