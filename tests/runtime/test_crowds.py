"""A crowd is found whole with no flag, however the model is run."""

import json
import pickle

import numpy as np
import onnx
import pytest
import torch
from helpers.deploy import stock_config
from mmcv.ops import batched_nms
from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS
from mmengine import ConfigDict, DefaultScope
from PIL import Image

import retina_plugin as rp
from retina_plugin.evaluation import budget, nms
from retina_plugin.modelfile.file import ModelFile, portable_config, save_model

SIDE, STEP = 640, 16
DOTS = [(x, y) for y in range(STEP, SIDE, STEP) for x in range(STEP, SIDE, STEP)]  # 1,521.
COCO = list(CocoDataset.METAINFO['classes'])


def dot_config(classes=1, **test_cfg):
    """Stock's `test_cfg`, and at each cell four anchors that are much alike."""
    cfg = stock_config({'model.test_cfg': dict(nms_pre=1000) | test_cfg})
    cfg.model.bbox_head.num_classes = classes
    cfg.model.bbox_head.anchor_generator.update(
        octave_base_scale=1, scales_per_octave=1, ratios=[1, 1.05, 1.1, 0.95]
    )
    cfg.test_dataloader.dataset.pipeline[1].scale = (SIDE, SIDE)
    return cfg


def dot_model(path, cfg=None, classes=('dot',)):
    """Weights set by hand, which give an 8 px box to each bright cell of the finest level."""
    cfg = cfg or dot_config(len(classes))
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(ConfigDict(cfg.model))
    convs = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Conv2d)}
    passing = ('backbone.conv1', 'layer2.0.downsample.0', 'lateral_convs.0.conv')
    passing += ('fpn_convs.0.conv', 'cls_convs.0.conv')
    with torch.no_grad():
        for name, conv in convs.items():
            for values in conv.parameters():
                values.zero_()
            centre = conv.kernel_size[0] // 2
            conv.weight[0, 0, centre, centre] = name.endswith(passing)
        last = model.bbox_head.retina_cls
        last.bias -= 9
        last.weight[:: len(classes), 0, 1, 1] = torch.tensor([5.2, 5.1, 5.0, 4.9])
    save_model(path, ModelFile(model.state_dict(), list(classes), portable_config(cfg)))
    return path


def write_dots(folder, dots, classes=('dot',)):
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    for place, (x, y) in enumerate(dots):
        pixels[y - 2 : y + 3, x - 2 : x + 3] = 255 - place % 30
    Image.fromarray(pixels).save(folder / 'dots.png')
    boxes = [[x - 4, y - 4, 8, 8] for x, y in dots]
    content = dict(
        images=[dict(id=0, file_name='dots.png', width=SIDE, height=SIDE)],
        annotations=[
            dict(id=n, image_id=0, bbox=box, area=64, iscrowd=0, category_id=0)
            for n, box in enumerate(boxes, 1)
        ],
        categories=[dict(id=label, name=name) for label, name in enumerate(classes)],
    )
    (folder / 'test.json').write_text(json.dumps(content))
    return folder


@pytest.fixture(scope='module')
def crowd(tmp_path_factory):
    """Holds the data, model.pth and its exports."""
    folder = write_dots(tmp_path_factory.mktemp('crowd'), DOTS)
    model = dot_model(folder / 'model.pth')
    rp.export(model, folder / 'model.onnx')
    rp.export(model, folder / 'raw.onnx', no_nms=True)
    return folder


@pytest.mark.filterwarnings('error:The cap of')
@pytest.mark.parametrize('name', ['model.pth', 'model.onnx', 'raw.onnx'])
def test_a_crowd_is_whole_unless_cocos_rule_is_asked_for(crowd, tmp_path, name):
    found = rp.Detector(crowd / name)(crowd / 'dots.png')
    assert sorted(((found.boxes[:, :2] + found.boxes[:, 2:]) / 2).round().tolist()) == sorted(
        map(list, DOTS)
    )
    whole = rp.evaluate(crowd / name, data=crowd, work_dir=tmp_path)
    assert whole.metrics['coco/counted/dot'] == len(DOTS)
    assert whole.metrics['coco/bbox_mAP'] == pytest.approx(1)
    assert not whole.details.results[0].capped
    cut = rp.evaluate(crowd / name, data=crowd, work_dir=tmp_path, max_detections=100)
    assert cut.metrics['coco/bbox_mAP'] == pytest.approx(7 / 101)  # Recall reaches 0.066.
    assert len(cut.details.results[0]) == 100 and cut.details.results[0].capped


@pytest.mark.parametrize('options', [{}, dict(tta=True)], ids=str)
def test_a_stock_config_finds_the_crowd_of_other_data(crowd, tmp_path, options):
    cfg = dot_config()
    cfg.tta_pipeline = None
    cfg.dump(config := tmp_path / 'stock.py')
    options = dict(options, config=config, data=crowd, work_dir=tmp_path / 'out')
    assert rp.evaluate(crowd / 'model.pth', **options).metrics['retina/recall/dot'] == 1


def test_coco_is_scored_by_the_configs_cap_and_a_crowd_of_its_classes_is_not(tmp_path):
    model = dot_model(tmp_path / 'model.pth', classes=COCO)
    write_dots(tmp_path, DOTS[:150], COCO)
    labels = json.loads((file := tmp_path / 'test.json').read_text())
    for objects, scored in ((150, 150), (7, 100)):
        file.write_text(json.dumps(labels | dict(annotations=labels['annotations'][:objects])))
        (result,) = rp.evaluate(model, data=file, work_dir=tmp_path / 'out').details.results
        assert len(result) == scored


def test_a_cap_that_someone_chose_stands_and_is_reported(crowd, tmp_path, capsys):
    model = dot_model(tmp_path / 'model.pth', dot_config(max_per_img=500))
    with pytest.warns(UserWarning, match='cap of 500 '):
        assert len(rp.Detector(model)(crowd / 'dots.png')) == 500
    assert rp.evaluate(model, data=crowd, work_dir=tmp_path).metrics['coco/counted/dot'] == 500
    assert 'cut some off in 1 of 1 images' in capsys.readouterr().out


@pytest.mark.parametrize('name', ['model.pth', 'model.onnx'])
def test_running_out_of_candidates_is_never_silent(crowd, tmp_path, name):
    model = dot_model(tmp_path / 'model.pth', dot_config(nms_pre=40, max_per_img=50))
    model = rp.export(model, tmp_path / name).path if name == 'model.onnx' else model
    (found,) = rp.Detector(model).stream([crowd / 'dots.png'])
    (scored,) = rp.evaluate(model, data=crowd, work_dir=tmp_path).details.results
    assert len(found) == len(scored) < 50 and found.capped and scored.capped


@pytest.mark.parametrize('threshold', [0.99, 0.85])
def test_an_older_threshold_from_under_the_cap_never_loses_a_crowd_silently(
    crowd, tmp_path, threshold
):
    content = torch.load(crowd / 'model.pth') | dict(thresholds=dict(dot=threshold))
    torch.save(content, new := tmp_path / 'new.pth')
    del content['seen']
    torch.save(content | dict(format_version=2), old := tmp_path / 'old.pth')
    kept = len(rp.Detector(new)(crowd / 'dots.png'))
    assert kept < len(DOTS)
    with pytest.warns(UserWarning, match='older model.*--load-from'):
        found = rp.Detector(old)(crowd / 'dots.png')
        scored = rp.evaluate(old, data=crowd, work_dir=tmp_path)
    wanted = len(DOTS) if threshold > 0.9 else kept
    assert len(found) == scored.metrics['coco/counted/dot'] == wanted


def test_a_higher_cap_keeps_its_top_ks_small_and_warns_of_tensorrts_nms(crowd, tmp_path):
    file = rp.export(
        crowd / 'model.pth', tmp_path / 'm.onnx', max_detections=7000, shape=(640, 640)
    )
    graph = onnx.load(file.path).graph
    values = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    sizes = [values[node.input[1]].item() for node in graph.node if node.op_type == 'TopK']
    # Ten candidates for each row, and the rows are ordered after NMS and after the thresholds.
    assert sum(sizes) == (10 + 2) * 7000 and max(sizes) == 3840
    assert 'TensorRT' in file.warnings[0]
    assert len(rp.Detector(file)(np.full((SIDE, SIDE, 3), 255, np.uint8))) > 6000


@pytest.mark.parametrize('metric', ['CocoMetric', 'RetinaMetric'])
def test_an_exported_file_is_scored_with_a_config_as_its_model_is(tmp_path, crowd, metric):
    cfg, labels = dot_config(), str(write_dots(tmp_path, DOTS[:60]) / 'test.json')
    source = dict(data_root=str(tmp_path), ann_file=labels, data_prefix=dict(img=''))
    cfg.test_dataloader.update(num_workers=0, persistent_workers=False)
    cfg.test_dataloader.dataset.update(source, metainfo=dict(classes=('dot',)))
    cfg.test_evaluator = dict(type=metric, ann_file=labels)
    cfg.dump(config := tmp_path / 'stock.py')
    for name, data in (('model.pth', None), ('model.onnx', None), ('model.onnx', labels)):
        options = dict(work_dir=tmp_path / 'out', out=tmp_path / 'boxes.pkl', batch_size=2)
        scored = rp.evaluate(crowd / name, config=config, data=data, **options)
        assert scored.metrics['coco/bbox_mAP'] == pytest.approx(1)
        (dumped,) = pickle.loads((tmp_path / 'boxes.pkl').read_bytes())
        assert dumped['pred_instances']['bboxes'].shape == (60, 4)


def test_a_large_data_set_has_less_room_but_never_too_little_for_its_crowds():
    class Images(list):
        get_data_info = list.__getitem__

    sparse, crowded = dict(instances=[{}] * 7), dict(instances=[{}] * 900)
    assert budget.room_in(Images([sparse] * 10)) == (10_000, False)
    assert budget.room_in(Images([sparse] * 5000)) == (1000, False)
    assert budget.room_in(Images([sparse] * 5000 + [crowded])) == (3600, True)


@pytest.mark.parametrize('seed', range(6))
def test_nms_in_blocks_keeps_what_one_pass_keeps(seed, monkeypatch):
    monkeypatch.setattr(nms, '_FIRST_BLOCK', 16)
    torch.manual_seed(seed)
    corners = torch.randint(0, 30, (600, 2)).float()
    given = torch.cat([corners, corners + 10], 1), torch.rand(600), torch.randint(0, 2, (600,))
    settings, limit = dict(type='nms', iou_threshold=0.5), (20, 1000)[seed % 2]
    wanted = batched_nms(*given, settings)[1]
    kept = batched_nms(*given, nms.bounded(settings, limit))[1]
    assert kept.tolist() == wanted[: len(kept)].tolist()
    assert limit < len(kept) < len(wanted) if limit == 20 else len(kept) == len(wanted)
