import itertools
import sys

import pytest
import torch
from safetensors.torch import save_file

from retina_plugin.errors import UserError
from retina_plugin.models import TimmBackbone

timm = pytest.importorskip('timm')
VIT, SMALL = 'vit_small_patch14_dinov2', dict(depth=2, embed_dim=24, num_heads=2, img_size=56)


def loaded(tmp_path, weights, **settings):
    save_file({name: value.clone() for name, value in weights.items()}, tmp_path / 'w.safetensors')
    source = dict(type='Pretrained', checkpoint=str(tmp_path / 'w.safetensors'))
    backbone = TimmBackbone(VIT, options=SMALL, init_cfg=source, **settings)
    backbone.init_weights()
    return backbone


def test_a_transformers_tokens_are_timms(tmp_path):
    net = timm.create_model(VIT, **SMALL, init_values=1.0).eval()
    backbone, images = loaded(tmp_path, net.state_dict()).eval(), torch.randn(2, 3, 64, 64)
    smaller = torch.nn.functional.interpolate(images, (56, 56), mode='bilinear')
    expected = net.forward_features(smaller)[:, 1:].transpose(1, 2).unflatten(2, (4, 4))
    torch.testing.assert_close(backbone(images)[1], expected)


@pytest.mark.parametrize(
    ('size', 'tops', 'lefts'),
    [((64, 32), [0], [0]), ((96, 160), [0, 2], [0, 3, 6]), ((32, 128), [0], [0, 2, 4])],
)
def test_a_large_image_is_a_blend_of_its_windows(tmp_path, size, tops, lefts):
    weights = timm.create_model(VIT, **SMALL, init_values=1.0).state_dict()
    whole, windowed = (loaded(tmp_path, weights, window=side).eval() for side in (None, 64))
    images, shape = torch.randn(2, 3, *size), [side // 16 for side in size]
    total, shares = torch.zeros(2, 24, *shape), torch.zeros(shape)
    tent = {2: torch.ones(2), 4: torch.tensor([1.0, 4, 4, 1])}
    for top, left in itertools.product(tops, lefts):
        tokens = whole(images[..., 16 * top : 16 * top + 64, 16 * left : 16 * left + 64])[1]
        share = torch.outer(*(tent[side] for side in tokens.shape[2:]))
        total[..., top : top + 4, left : left + 4] += share * tokens
        shares[top : top + 4, left : left + 4] += share
    torch.testing.assert_close(windowed(images)[1], total / shares, rtol=0, atol=1e-4)


def test_metas_names_for_dinov2_load(tmp_path):
    ours = timm.create_model(VIT, **SMALL).state_dict()
    theirs = {'embeddings.cls_token': ours['cls_token']}
    theirs['embeddings.position_embeddings'] = ours['pos_embed']
    for kind in ('weight', 'bias'):
        theirs[f'embeddings.patch_embeddings.projection.{kind}'] = ours[f'patch_embed.proj.{kind}']
        theirs[f'layernorm.{kind}'] = ours[f'norm.{kind}']
        for block in range(2):
            at, own = f'encoder.layer.{block}', f'blocks.{block}'
            for part, value in zip(
                ('query', 'key', 'value'), ours[f'{own}.attn.qkv.{kind}'].chunk(3)
            ):
                theirs[f'{at}.attention.attention.{part}.{kind}'] = value
            theirs[f'{at}.attention.output.dense.{kind}'] = ours[f'{own}.attn.proj.{kind}']
            for n in (1, 2):
                theirs[f'{at}.layer_scale{n}.lambda1'] = ours[f'{own}.ls{n}.gamma']
                for layer in (f'norm{n}', f'mlp.fc{n}'):
                    theirs[f'{at}.{layer}.{kind}'] = ours[f'{own}.{layer}.{kind}']
    torch.testing.assert_close(loaded(tmp_path, theirs).net.state_dict(), ours)


@pytest.mark.parametrize(
    ('name', 'settings'), [('resnet10t', {}), (VIT, dict(options=SMALL, trained_blocks=1))]
)
def test_three_maps_and_no_trained_weight_is_unused(name, settings):
    backbone = TimmBackbone(name, **settings)
    maps = backbone(torch.randn(2, 3, 64, 96))
    assert [each.shape[1:] for each in maps] == [
        (width, 64 // stride, 96 // stride)
        for width, stride in zip(backbone.out_channels, (8, 16, 32))
    ]
    sum(each.sum() for each in maps).backward()
    assert all(each.requires_grad == (each.grad is not None) for each in backbone.parameters())


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="does not hold timm's weights"):
        loaded(tmp_path, {'conv1.weight': torch.zeros(1)})
    with pytest.raises(UserError, match='timm has no architecture'):
        TimmBackbone('resnet19')
    monkeypatch.setitem(sys.modules, 'timm', None)
    with pytest.raises(UserError, match='pip install timm'):
        TimmBackbone(VIT)
