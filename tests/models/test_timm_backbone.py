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
