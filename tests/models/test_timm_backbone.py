import itertools
import json
import math

import huggingface_hub
import pytest
import timm
import torch
from helpers.deploy import assert_same, picture, save_lively_model, stock_config
from helpers.engine import write_coco
from mmdet.models import DetDataPreprocessor
from safetensors.torch import save_file

import retina_plugin as rp
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import load_model
from retina_plugin.models import TimmBackbone
from retina_plugin.models.fast.layout import channels_last_faults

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


def as_timm_reads_a_part(net, images, top, left, usual):
    """Its tokens with those of its 4 x 4 positions, and the attention that `reach` promises."""
    rows, columns = (side // 16 for side in images.shape[2:])
    patches = torch.nn.functional.interpolate(images, (14 * rows, 14 * columns), mode='bilinear')
    places = net.pos_embed[:, 1:].unflatten(1, (4, 4))[:, top : top + rows, left : left + columns]
    x = (net.patch_embed.proj(patches).permute(0, 2, 3, 1) + places).flatten(1, 2)
    x = torch.cat([(net.cls_token + net.pos_embed[:, :1]).expand(len(x), -1, -1), x], dim=1)
    for block in net.blocks:
        block.attn.fused_attn = False
        block.attn.scale = (math.log(1 + rows * columns, usual) / block.attn.head_dim) ** 0.5
    return net.norm(net.blocks(x))[:, 1:].mT.unflatten(2, (rows, columns))


def test_within_reach_an_image_is_read_whole_at_the_positions_in_the_middle(tmp_path):
    net = timm.create_model(VIT, **SMALL, init_values=1.0).eval()
    torch.nn.init.normal_(net.blocks[0].attn.qkv.weight)  # Or attention would be even anyway.
    backbone = loaded(tmp_path, net.state_dict(), window=32, reach=64).eval()
    for size, corner in (((64, 64), (0, 0)), ((32, 64), (1, 0)), ((32, 32), (1, 1))):
        images = torch.randn(2, 3, *size)
        expected = as_timm_reads_a_part(net, images, *corner, usual=5)
        torch.testing.assert_close(backbone(images)[1], expected, rtol=0, atol=1e-4)
    wide = torch.randn(1, 3, 64, 160)
    torch.testing.assert_close(backbone(wide)[1][..., :3], backbone(wide[..., :64])[1][..., :3])


def test_training_meets_every_part_of_the_positions(tmp_path):
    net = timm.create_model(VIT, **SMALL, init_values=1.0).eval()
    image, corners = torch.randn(1, 3, 32, 32), itertools.product(range(3), repeat=2)
    parts = torch.cat([as_timm_reads_a_part(net, image, *each, usual=5) for each in corners])
    found = loaded(tmp_path, net.state_dict(), window=32, reach=64)(image.expand(200, -1, -1, -1))
    misfit, corner = (found[1][:, None] - parts).abs().flatten(2).amax(dim=2).min(dim=1)
    assert misfit.max() < 1e-4 and len(corner.unique()) == 9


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
    ('name', 'settings'),
    [
        ('resnet10t', {}),
        (VIT, dict(options=SMALL, trained_blocks=1)),
        (VIT, dict(options=SMALL, trained_blocks=1, mixed_channels=8, window=32, reach=96)),
    ],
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


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(UserError, match="does not hold timm's weights"):
        loaded(tmp_path, {'conv1.weight': torch.zeros(1)})
    with pytest.raises(UserError, match='timm has no architecture'):
        TimmBackbone('resnet19')


TINY, HALVES = 'vit_small_patch16_224', dict(mean=(0.5,) * 3, std=(0.5,) * 3)
IMAGENETS = dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
NARROW = dict(depth=1, embed_dim=24, num_heads=2, img_size=32)


def normalised(images, mean, std):
    return (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


@pytest.fixture
def vit(tmp_path, monkeypatch):
    """A network whose published weights differ in their pixels, saved as the Hub has it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', lambda _, name: name)
    net = timm.create_model(TINY, **NARROW).eval()
    save_file(net.state_dict(), 'model.safetensors')
    return net


def started(source, given=None, **settings):
    init_cfg = dict(type='Pretrained', checkpoint=source)
    backbone = TimmBackbone(TINY, options=NARROW, init_cfg=init_cfg, **settings).eval()
    if given:
        values = {key: [255 * each for each in value] for key, value in given.items()}
        backbone.set_input_normalisation(DetDataPreprocessor(**values, bgr_to_rgb=True))
    backbone.init_weights()
    return backbone


def assert_sees(backbone, net, expected, given=IMAGENETS):
    images = torch.rand(1, 3, 32, 32)
    tokens = net.forward_features(normalised(images, **expected))[:, 1:].transpose(1, 2)
    found = backbone(normalised(images, **given))[1].flatten(2)
    torch.testing.assert_close(found, tokens, rtol=0, atol=1e-4)


@pytest.mark.parametrize('given', [IMAGENETS, HALVES])
def test_weights_get_the_pixels_that_they_were_trained_on(vit, given):
    assert_sees(started(f'hf://timm/{TINY}.augreg_in21k', given), vit, HALVES, given)
    assert_sees(started(f'hf://timm/{TINY}.dino', given), vit, IMAGENETS, given)


def test_a_file_that_does_not_show_its_pixels_is_asked_about(vit, tmp_path):
    with pytest.raises(UserError, match=r'model.backbone.mean="\[0.5, 0.5, 0.5\]"'):
        started('model.safetensors')
    assert_sees(started('model.safetensors', **HALVES), vit, HALVES)
    with pytest.raises(UserError, match='does not say'):  # The preprocessor's are no evidence.
        started('model.safetensors', HALVES)
    save_file(vit.state_dict(), f'{TINY}.augreg_in21k.safetensors')
    assert_sees(started(f'{TINY}.augreg_in21k.safetensors'), vit, HALVES)
    own = dict(mean=(0.1, 0.2, 0.3), std=(1.0, 0.5, 0.25))
    (tmp_path / 'config.json').write_text(json.dumps(dict(architecture=TINY, pretrained_cfg=own)))
    assert_sees(started('model.safetensors'), vit, own)


def test_a_saved_model_keeps_its_pixels_under_any_config(vit):
    state = started(f'hf://timm/{TINY}.augreg_in21k').state_dict()
    backbone = started(f'hf://timm/{TINY}.dino')
    backbone.load_state_dict(state)
    assert_sees(backbone, vit, HALVES)
    del state['rescaling']  # As formats 1 and 2 have it.
    backbone.load_state_dict(state)
    assert_sees(backbone, vit, IMAGENETS)


SWIN = dict(embed_dim=8, depths=(1, 2, 1, 1), num_heads=(1, 1, 1, 1), window_size=2, img_size=64)
MAXVIT = dict(embed_dim=(32,) * 4, depths=(1,) * 4, stem_width=8, img_size=64)


@pytest.mark.parametrize(
    ('name', 'options'), [('swin_tiny_patch4_window7_224', SWIN), ('maxvit_pico_rw_256', MAXVIT)]
)
def test_a_network_of_one_size_takes_any_and_is_timms_at_its_own(name, options):
    backbone = TimmBackbone(name, options=options).eval()
    net = timm.create_model(name, **options).eval()
    net.load_state_dict(backbone.net.state_dict(), strict=False)
    images = torch.randn(2, 3, 64, 64)
    expected = net.forward_intermediates(images, 3, intermediates_only=True)
    torch.testing.assert_close(list(backbone(images)), expected)
    assert [each.shape[2:] for each in backbone(torch.randn(2, 3, 32, 160))] == [
        (32 // stride, 160 // stride) for stride in (8, 16, 32)
    ]
    if 'maxvit' in name:  # Its first window alone covers the first cell.
        wider = backbone(torch.cat([images, torch.randn(2, 3, 64, 96)], dim=3))
        torch.testing.assert_close(wider[0][..., :4], expected[0][..., :4])


@pytest.mark.parametrize(
    ('name', 'options', 'widths'),
    [
        ('swin_tiny_patch4_window7_224', SWIN, [16, 32, 64]),
        ('maxvit_pico_rw_256', MAXVIT, [32, 32, 32]),
    ],
)
def test_such_a_network_exports_for_any_size(name, options, widths, tmp_path):
    backbone = dict(_delete_=True, type='TimmBackbone', name=name, options=options)
    neck = dict(in_channels=widths, start_level=0)
    save_lively_model(
        tmp_path / 'a.pth', stock_config({'model.backbone': backbone, 'model.neck': neck})
    )
    rp.export(tmp_path / 'a.pth', tmp_path / 'a.onnx')
    own, exported = (rp.Detector(tmp_path / each, threshold='all') for each in ('a.pth', 'a.onnx'))
    for image in (picture(0), picture(1, 30, 200)):
        assert_same(exported(image), own(image))


@pytest.mark.parametrize('given', [IMAGENETS, HALVES])
def test_training_follows_the_preprocessor_and_the_file_keeps_it(vit, given, tiny_config, tmp_path):
    source = dict(type='Pretrained', checkpoint=f'hf://timm/{TINY}.augreg_in21k')
    backbone = dict(type='TimmBackbone', name=TINY, options=NARROW, trained_blocks=0)
    settings = {
        'model.backbone': dict(backbone, _delete_=True, init_cfg=source),
        'model.neck': dict(in_channels=[128, 24, 24], start_level=0),
        'model.data_preprocessor': {key: [255 * v for v in each] for key, each in given.items()},
        'default_hooks.curves': None,
    }
    data = write_coco(tmp_path / 'data', dict(train=2, val=1))
    run = rp.train(tiny_config, data=data, epochs=1, work_dir='run', cfg_options=settings)
    assert_sees((file := load_model(run.model)).build().backbone, vit, HALVES, given)
    del file.state_dict['backbone.rescaling']  # As formats 1 and 2 have it.
    assert_sees(file.build().backbone, vit, given, given)


def test_a_backbone_that_pools_without_padding_may_be_channels_last_on_a_gpu():
    backbone = TimmBackbone(VIT, options=SMALL)
    assert channels_last_faults(backbone, torch.device('cuda')) == []


def test_dropout_of_the_positioned_tokens_acts_in_training():
    backbone = TimmBackbone(VIT, options={**SMALL, 'pos_drop_rate': 0.5})
    images = torch.randn(1, 3, 64, 64)
    in_training = backbone.train()(images)[1]
    in_prediction = backbone.eval()(images)[1]
    assert not torch.allclose(in_training, in_prediction, atol=1e-3)


@pytest.mark.parametrize(
    ('name', 'settings', 'named'),
    [
        ('test_convnext', dict(window=64), 'window'),
        ('test_convnext', dict(window=64, reach=128), 'reach'),
        ('test_convnext', dict(mixed_channels=8), 'mixed_channels'),
        ('test_convnext', dict(tapped_blocks=(0, 1)), 'tapped_blocks'),
        (VIT, dict(options={**SMALL, 'patch_drop_rate': 0.5}), 'patch_drop_rate'),
    ],
)
def test_a_setting_with_no_effect_is_named_in_the_log(name, settings, named, log):
    TimmBackbone('test_convnext')
    TimmBackbone(VIT, options=SMALL, window=64)
    assert 'no effect' not in log.text
    TimmBackbone(name, **settings)
    assert f'{named} has no effect on {name}' in log.text


def test_a_negative_number_of_trained_blocks_is_refused():
    with pytest.raises(UserError, match='trained_blocks must be 0 or more, not -1'):
        TimmBackbone(VIT, options=SMALL, trained_blocks=-1)
