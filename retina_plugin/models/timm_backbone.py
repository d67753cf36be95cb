"""`TimmBackbone`: a network from timm, giving RetinaNet's three feature maps."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.errors import UserError

_STRIDES = [8, 16, 32]
_TOKEN = 16  # Image pixels to a transformer's token, whatever its patch size.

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


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Feature maps at strides 8, 16 and 32. `out_channels` lists their widths, for the neck.

    A network with stages gives its last three. A plain vision transformer has only stride 16, so
    its tokens are pooled for stride 32, and enlarged and joined with a small convolutional stem's
    output for stride 8.

    Args:
        name: A timm architecture, such as 'convnext_tiny' or 'vit_small_patch14_dinov2'.
        trained_blocks: For a transformer, train only this many of its last blocks.
        tapped_blocks: For a transformer, the blocks whose tokens are joined. By default the last.
        stem_channels: For a transformer, the width of each half of the stride 8 map.
        window: For a transformer, the side in pixels of the images that it trains on. It reads a
            larger image in overlapping windows of that side, as it is less exact at other sizes.
        options: Further arguments of `timm.create_model`, such as `drop_path_rate`.
        init_cfg: `dict(type='Pretrained', checkpoint='hf://timm/NAME.TAG')`, or a local file.
            DINOv2's weights may also be Meta's own, such as 'hf://facebook/dinov2-small'.

    Raises:
        UserError: timm is not installed, or has no such network that can serve.
    """

    is_init: bool

    def __init__(
        self,
        name: str,
        trained_blocks: int | None = None,
        tapped_blocks: Sequence[int] = (-1,),
        stem_channels: int = 64,
        window: int | None = None,
        options: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        try:
            import timm
        except ImportError:
            raise UserError(f'The backbone {name} needs timm. Run `pip install timm`.') from None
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
        self.name, self.window = name, window
        self.net: Any = timm.create_model(name, num_classes=0, **(options or {}))
        self.is_transformer = type(self.net) is timm.models.VisionTransformer
        if self.is_transformer:
            self._adapt_transformer(trained_blocks, tapped_blocks, stem_channels)
        elif trained_blocks is not None:
            raise UserError(f'trained_blocks is for plain vision transformers, not for {name}.')
        else:
            self._adapt_stages()

    def _adapt_stages(self) -> None:
        last = list(getattr(self.net, 'feature_info', ()))[-3:]
        strides = [stage['reduction'] for stage in last]
        if strides != _STRIDES or not hasattr(self.net, 'forward_intermediates'):
            raise UserError(f'{self.name} does not give feature maps at strides {_STRIDES}.')
        self.out_channels = [stage['num_chs'] for stage in last]
        self.net.prune_intermediate_layers(3, prune_norm=True)  # DDP refuses unused weights.

    def _adapt_transformer(self, trained: int | None, tapped: Sequence[int], width: int) -> None:
        depth = len(self.net.blocks)
        if not tapped or not all(-depth <= block < depth for block in tapped):
            raise UserError(f"tapped_blocks must be among {self.name}'s {depth} blocks.")
        self.tapped = sorted({block % depth for block in tapped})
        self.net.prune_intermediate_layers(self.tapped)
        if trained is not None:
            self.net.requires_grad_(False)
            self.net.blocks[max(0, len(self.net.blocks) - trained) :].requires_grad_(True)
        joined = self.net.embed_dim * len(self.tapped)
        self.out_channels = [2 * width, joined, joined]
        self.enlarge = nn.ConvTranspose2d(joined, width, 2, stride=2)
        self.stem = nn.Sequential()
        for before, after in ((3, width // 4), (width // 4, width // 2), (width // 2, width)):
            conv = nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
            self.stem.extend([conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True)])

    def init_weights(self) -> None:
        """Load the weights that `init_cfg` names, all of which must be there."""
        source = (self.init_cfg or {}).get('checkpoint')
        if source and not self.is_init:
            given = load_checkpoint(source)
            given, own = _as_timm(given.get('state_dict', given)), self.net.state_dict()
            if wrong := [k for k in own if k not in given or given[k].shape != own[k].shape]:
                raise UserError(
                    f"{source} does not hold timm's weights for {self.name}: {len(wrong)} tensors "
                    f'are missing or of another shape, such as {wrong[0]}.'
                )
            self.net.load_state_dict({key: given[key] for key in own})
        self.is_init = True

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """The maps of (B, 3, H, W) images whose sides are multiples of 32."""
        if not self.is_transformer:
            return tuple(self.net.forward_intermediates(images, 3, intermediates_only=True))
        tokens = self._token_map(images)
        fine = torch.cat([self.stem(images), self.enlarge(tokens)], dim=1)
        return fine, tokens, F.avg_pool2d(tokens, 2)

    def _token_map(self, images: Tensor) -> Tensor:
        """(B, C, H / 16, W / 16)."""
        net, embed = self.net, self.net.patch_embed
        rows, columns = images.shape[2] // _TOKEN, images.shape[3] // _TOKEN
        size = rows * embed.patch_size[0], columns * embed.patch_size[1]
        x = embed.proj(F.interpolate(images, size, mode='bilinear'))
        if self.window is None:
            return self._attend(x)
        (down, blend_down), (across, blend_across) = (
            _windows(torch.arange(side, device=x.device), self.window // _TOKEN)
            for side in (rows, columns)
        )
        x = x.index_select(2, down.flatten()).index_select(3, across.flatten())
        x = x.reshape(-1, net.embed_dim, *down.shape, *across.shape).permute(0, 2, 4, 1, 3, 5)
        x = self._attend(x.reshape(-1, net.embed_dim, down.shape[1], across.shape[1]))
        x = x.reshape(-1, down.shape[0], across.shape[0], *x.shape[1:]).permute(0, 3, 1, 4, 2, 5)
        x = x.reshape(-1, self.out_channels[1], blend_down.shape[1], blend_across.shape[1])
        return blend_down.to(x.dtype) @ x @ blend_across.to(x.dtype).T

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
            grid = F.interpolate(grid, (rows, columns), mode='bicubic')
            x = x + grid.flatten(2).transpose(1, 2)
            prefix = prefix + net.pos_embed[:, :skipped] if skipped else prefix
        x = net.norm_pre(torch.cat([prefix.expand(x.shape[0], -1, -1), x], dim=1))
        taps = []
        for index, block in enumerate(net.blocks):
            x = block(x)
            if index in self.tapped:
                taps.append(net.norm(x[:, net.num_prefix_tokens :]))
        tokens = torch.cat(taps, dim=2)
        return tokens.reshape(-1, rows, columns, self.out_channels[1]).permute(0, 3, 1, 2)


def _windows(places: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """The (N, side) places in each window along an axis, and the matrix that blends them back.

    A place counts most in the window whose middle is nearest. The arithmetic is on tensors, so
    that an exported graph takes any size.
    """
    within, last = places[:side], places[-side:][:1]
    order = places[: places[: -side : side * 3 // 4].shape[0] + 1]
    covered = (order * last // order[-1:].clamp(min=1))[:, None] + within
    weights = torch.minimum(within + 1, within[-1:] + 1 - within).float().square()
    blend = ((places[:, None, None] == covered) * weights).flatten(1)
    return covered, blend / blend.sum(dim=1, keepdim=True)


def _as_timm(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """DINOv2's weights under timm's names, if they have transformers'. Others are unchanged."""
    if 'embeddings.position_embeddings' not in weights:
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
