"""Running timm's plain vision transformer on a map of patches of any size.

timm's own resizing of the position embedding can't be exported for every size, so it is done here.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retina_plugin.errors import UserError


def tapped_tokens(
    net: Any, patches: Tensor, tapped: Sequence[int], max_side_tokens: int | None
) -> Tensor:
    """The tapped blocks' tokens, as a (B, C * len(tapped), rows, columns) map.

    Args:
        net: timm's `VisionTransformer`.
        patches: (B, C, rows, columns), from its patch embedding.
        max_side_tokens: The position embedding is resized to this side, and then cropped to
            the map. With None, it is resized to the map itself.
    """
    rows, columns = patches.shape[2:]
    tokens = patches.flatten(2).transpose(1, 2)  # (B, rows * columns, C)
    tokens = net.patch_embed.norm(tokens)
    prefix = _prefix_tokens(net, tokens)
    if net.pos_embed is not None:
        # The embedding starts with the class and register tokens' positions, if they have any.
        prefix_length = 0 if net.no_embed_class else net.num_prefix_tokens
        embedding = net.pos_embed[:, prefix_length:].transpose(1, 2)  # (1, C, H * W)
        embedding = embedding.unflatten(2, net.patch_embed.grid_size)  # (1, C, H, W)
        if max_side_tokens is None:
            positions = _fitted_positions(embedding, rows, columns)
        elif net.training:
            positions = _random_positions(
                embedding, max_side_tokens, rows, columns, batch_size=len(tokens)
            )
        else:
            positions = _middle_positions(embedding, max_side_tokens, rows, columns)
        tokens = tokens + positions
        if prefix_length > 0:
            prefix = prefix + net.pos_embed[:, :prefix_length]

    prefix = prefix.expand(tokens.shape[0], -1, -1)
    tokens = torch.cat([prefix, tokens], dim=1)
    tokens = net.norm_pre(net.pos_drop(tokens))
    outputs = []
    for index, block in enumerate(net.blocks):
        tokens = block(tokens)
        if index in tapped:
            patch_tokens = tokens[:, net.num_prefix_tokens :]
            outputs.append(net.norm(patch_tokens))
    channels = net.embed_dim * len(tapped)
    joined = torch.cat(outputs, dim=2).reshape(-1, rows, columns, channels)
    return joined.permute(0, 3, 1, 2)  # (B, rows, columns, channels) to channels first.


def _prefix_tokens(net: Any, like: Tensor) -> Tensor:
    """(1, N, C): the class token and the register tokens. A network may have none."""
    parts = [like.new_zeros(1, 0, net.embed_dim)]
    for tokens in (net.cls_token, net.reg_token):
        if tokens is not None:
            parts.append(tokens)
    return torch.cat(parts, dim=1)


def _fitted_positions(embedding: Tensor, rows: int, columns: int) -> Tensor:
    """(1, rows * columns, C): the (1, C, H, W) embedding, stretched over the map."""
    stretched = F.interpolate(embedding, (rows, columns), mode='bicubic')
    return stretched.flatten(2).transpose(1, 2)


def _random_positions(
    embedding: Tensor, max_side: int, rows: int, columns: int, batch_size: int
) -> Tensor:
    """(batch_size, rows * columns, C): for each image, a random crop of the resized embedding."""
    device = embedding.device
    tops = torch.randint(max_side - rows + 1, (batch_size, 1), device=device)
    lefts = torch.randint(max_side - columns + 1, (batch_size, 1), device=device)
    row_indices = tops + torch.arange(rows, device=device)
    column_indices = lefts + torch.arange(columns, device=device)
    return _positions_at(embedding, max_side, row_indices, column_indices)


def _middle_positions(embedding: Tensor, max_side: int, rows: int, columns: int) -> Tensor:
    """(1, rows * columns, C): the middle crop of the resized embedding."""
    row_indices = _centred_indices(rows, max_side, embedding.device)
    column_indices = _centred_indices(columns, max_side, embedding.device)
    return _positions_at(embedding, max_side, row_indices, column_indices)


def _centred_indices(length: int, max_side: int, device: torch.device) -> Tensor:
    """(1, length): consecutive indices from the middle of the range 0 to max_side - 1."""
    indices = torch.arange(length, device=device)[None]
    last_index = indices[:, -1:]  # A tensor, so that an exported graph takes any length.
    spare = max_side - 1 - last_index
    return indices + spare.div(2, rounding_mode='trunc')


def _positions_at(embedding: Tensor, max_side: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Resize the embedding to max_side x max_side, and read it at (B, R) rows and (B, S) columns.

    Returns:
        (B, R * S, C).
    """
    resized = F.interpolate(embedding, (max_side, max_side), mode='bicubic')
    table = resized[0].flatten(1).T  # (max_side * max_side, C)
    cells = rows[:, :, None] * max_side + columns[:, None, :]  # (B, R, S)
    return F.embedding(cells.flatten(1), table)


def sharpen_attention(net: Any, name: str, trained_tokens: int) -> None:
    """Keep attention over many tokens as sharp as it is over the `trained_tokens` of a window.

    Raises:
        UserError: The network normalises its queries, or has another kind of attention.
    """
    for block in net.blocks:
        attention: Any = getattr(block, 'attn', None)
        query_norm = getattr(attention, 'q_norm', None)
        if type(query_norm) is not nn.Identity:
            raise UserError(f"{name}'s attention does not suit reach. Set it to None.")
        attention.q_norm = _QueryScaling(trained_tokens)


class _QueryScaling(nn.Module):
    """Multiplies (B, heads, tokens, C) queries by sqrt(log(tokens) / log(trained_tokens))."""

    def __init__(self, trained_tokens: int) -> None:
        super().__init__()
        self.trained_tokens = trained_tokens

    def forward(self, queries: Tensor) -> Tensor:
        # The tokens are counted in a tensor, so that an exported graph takes any number of them.
        tokens = torch.ones(queries.shape[2], device=queries.device).sum()
        factor = (tokens.log() / math.log(self.trained_tokens)).sqrt()
        return queries * factor
