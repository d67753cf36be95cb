import csv
import io
import json
from dataclasses import replace

import pytest
import torch
from helpers.engine import write_coco
from mmdet.registry import MODELS
from mmengine.analysis import FlopAnalyzer

from retina_plugin.benchmarking import aspects, costs, formats, runs, table
from retina_plugin.benchmarking.memory import peak_bytes
from retina_plugin.commands.benchmark import variants
from retina_plugin.commands.cli import main
from retina_plugin.commands.records.benchmark import Benchmark
from retina_plugin.config.catalog import load_config
from retina_plugin.data.demo import DEMOS, draw_demo


def rows(folder):
    return json.loads((folder / 'benchmark.json').read_text())['rows']


@pytest.fixture
def commands(monkeypatch):
    """Runs each of a sweep's commands in this process, and lists them."""
    seen = []

    def call(line, stdout, stderr, env):
        seen.append(line[3:])
        with monkeypatch.context() as patch, open(stdout.name, 'a') as log:
            patch.setattr('sys.stderr', log)
            try:
                return main(line[3:])
            except RuntimeError:
                return 1

    monkeypatch.setattr(runs.subprocess, 'call', call)
    return seen


def test_peak_bytes():
    def work():
        torch.empty(1000)
        return torch.empty(300), torch.empty(500)

    assert peak_bytes(work, 'cpu') == 4000


def test_costs_of_ours_and_of_a_stock_config(tiny_config, tmp_path, capfd, monkeypatch):
    hooked, timer = [], costs.seconds

    def seconds(work):
        hooked.append(bool(torch.nn.modules.module._global_forward_hooks))
        return timer(work)

    monkeypatch.setattr(costs, 'seconds', seconds)
    stock = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'
    assert (
        main(
            f'benchmark {tiny_config} {stock} --image-size 64 --repeats 1'.split()
            + ['--work-dir', str(tmp_path)]
        )
        == 0
    )
    ours, theirs = rows(tmp_path)
    assert hooked == [False] * 4
    shown = ''.join(capfd.readouterr())
    assert 'falls back' not in shown
    assert 'batch size' in shown.partition('Not as')[2]
    model = MODELS.build(load_config(tiny_config).model).eval()
    counted = FlopAnalyzer(model, torch.zeros(1, 3, 64, 64)).by_operator()['conv']
    assert ours['gflops'] == pytest.approx(counted / 1e9)
    assert theirs['parameters'] == pytest.approx(21.41e6, rel=1e-3)
    assert theirs['train_peak_mb'] > 2 * 4 * 21.41  # Weights and momentum alone.
    assert '| retinanet_r18_fpn_1x_coco |' in (tmp_path / 'benchmark.md').read_text()


def test_a_sweep_resumes_and_counts_divergence(tiny_config, tmp_path, commands, capsys):
    line = (
        f'benchmark {tiny_config} --train --data demo --epochs 1 --batch-size 60 --no-costs '
        f'--work-dir {tmp_path} --grid optim_wrapper.optimizer.lr=0.001,1e30'
    ).split()
    assert main(line) == 0
    sound, diverged = rows(tmp_path)
    metrics = json.loads(next(tmp_path.glob('*0.001*/seed_0/metrics.json')).read_text())
    assert sound['ap75']['mean'] == metrics['coco/bbox_mAP_75']
    assert sound['ap_s']['mean'] == metrics['coco/bbox_mAP_s']
    assert 0 <= sound['ap']['mean'] <= 1 and diverged['diverged'] == '1 of 1'

    (model,) = tmp_path.glob('*0.001*/seed_0/model.pth')
    model.with_name('result.json').unlink()  # As if killed just before the end.
    assert main(line) == 0
    assert len(commands) == 3 and '--resume' in commands[2]
    assert rows(tmp_path)[0]['ap'] == sound['ap']

    assert main([*line, '--image-size', '96']) == 1
    assert 'other settings for train_pipeline' in capsys.readouterr().err
    grown = tmp_path / tiny_config.name  # A sweep's file gains a variable for a new row.
    grown.write_text(f"_base_ = {str(tiny_config)!r}\nnew_row = {{'train_cfg.max_epochs': 2}}\n")
    assert main([line[0], str(grown), *line[2:]]) == 0 and len(commands) == 3

    scoring = f'benchmark {tiny_config} --checkpoints {model} --data demo --no-costs'
    assert main([*scoring.split(), '--work-dir', str(tmp_path)]) == 0
    assert rows(tmp_path)[0]['ap']['mean'] == pytest.approx(sound['ap']['mean'], abs=1e-3)


def test_the_test_split_is_scored_with_no_second_training(tiny_config, tmp_path, commands):
    data = tmp_path / 'shapes'
    draw_demo(replace(DEMOS['demo'], train_images=4, val_images=5), data)
    # Of the drawn validation images, the last three become a test split.
    labels = data / 'annotations' / 'instances_val.json'
    content = json.loads(labels.read_text())
    (data / 'test').mkdir()
    for image in content['images'][2:]:
        (data / 'val' / image['file_name']).rename(data / 'test' / image['file_name'])
    for split, images in (('val', content['images'][:2]), ('test', content['images'][2:])):
        ids = {image['id'] for image in images}
        boxes = [box for box in content['annotations'] if box['image_id'] in ids]
        part = {**content, 'images': images, 'annotations': boxes}
        labels.with_name(f'instances_{split}.json').write_text(json.dumps(part))
    out = tmp_path / 'out'
    line = f'benchmark {tiny_config} --train --data {data} --epochs 2 --no-costs --work-dir {out}'
    assert main(line.split()) == 0
    notes = (out / 'benchmark.md').read_text()
    assert 'AP is on the val split of shapes.' in notes and 'chosen on those same images' in notes
    assert 'seed 0, trained for 2 epochs.' in notes and 'Backbone: ResNet-18.' in notes

    # A validation score that the test split can't have shows which of the two is reported.
    (result,) = out.glob('*/seed_0/result.json')
    result.write_text(json.dumps({**json.loads(result.read_text()), 'ap': 0.999}))
    for _ in range(2):
        assert main([*line.split(), '--split', 'test']) == 0
    assert [command[0] for command in commands] == ['train', 'test']
    assert load_config(commands[1][1]).test_dataloader.dataset.split == 'test'
    metrics = json.loads((result.parent / 'test' / 'metrics.json').read_text())
    assert rows(out)[0]['ap']['mean'] == metrics['coco/bbox_mAP'] != 0.999
    caption = (out / 'benchmark.tex').read_text()
    assert 'AP is on the test split of shapes.' in caption
    assert 'chosen on the val split of shapes.' in caption and r'\label{tab:out}' in caption


def test_rows_that_differ_are_named_in_the_notes():
    names = dict(
        small='retinanet_r18_fpn_focal_small',
        photo='retinanet_r18_fpn_focal_photo',
        plus='retinanet_dinov2_fpn_focal_plus',
    )
    configs = {row: load_config(name) for row, name in names.items()}
    backbones = aspects.in_words(aspects.backbone_of, configs)
    assert backbones == 'ResNet-18 (but vit_small_patch14_dinov2 for plus)'
    assert aspects.data_of(configs['photo'], 'val') == 'instances_val2017.json'
    _, differing = aspects.compare(configs)
    assert differing['box voting'] == ['photo', 'plus']
    assert differing['views of each image'] == ['plus']


def test_the_notes_say_when_no_epoch_was_chosen(tiny_config, tmp_path):
    data = write_coco(tmp_path / 'data')
    flags = f'--train --data {data} --epochs 2 --no-costs --work-dir {tmp_path}/out'
    only_the_end = '--cfg-options train_cfg.val_interval=2'
    assert main(f'benchmark {tiny_config} {flags} {only_the_end}'.split()) == 0
    notes = (tmp_path / 'out/benchmark.md').read_text()
    assert 'Each run is scored at its end.' in notes and 'chosen' not in notes


def test_a_papers_sweep_applies_to_another_config():
    rows = dict(sweep='paper/ablation_gamma_alpha', grid={'image_size': [192, 768]})
    found = variants(Benchmark('retinanet_r18_fpn_focal_small', **rows))
    assert len(found) == 14
    assert found[7].name == 'retinanet_r18_fpn_focal_small: gamma 0.5, alpha 0.5, image_size=768'
    assert found[7].cfg.model.bbox_head.loss_cls.gamma == 0.5
    assert found[7].cfg.train_dataloader.dataset.pipeline[2].scale == (768, 576)


def test_a_row_that_fails_leaves_the_others(tiny_config, tmp_path, commands, capsys):
    sweep = {
        'unread': {'model.bbox_head.prior_prbo': 0.1},
        'broken': {'model.neck.in_channels': [1, 2, 3, 4]},
        'sound': {'model.bbox_head.prior_prob': 'data', 'model.test_cfg.score_thr': 'prior'},
    }
    (config := tmp_path / 'rows.py').write_text(f'_base_ = {str(tiny_config)!r}\nsweep = {sweep}')
    line = f'benchmark nowhere.py {config} --data demo --repeats 1 --work-dir {tmp_path}/out'
    assert main([*line.split(), '--train', '--epochs', '1', '--batch-size', '60']) == 1
    found = rows(tmp_path / 'out')
    stages = ['loading', 'loading', 'training seed 0, costing', None]
    assert [row.get('failed') for row in found] == stages
    assert {'ap', 'gflops'} <= found[3].keys()
    assert "has no setting 'prior_prbo'" in capsys.readouterr().err
    assert main(['benchmark', 'nowhere.py', '--work-dir', str(tmp_path / 'out')]) == 1
    assert rows(tmp_path / 'out') == found


def table_of(name):
    outcomes = [
        {**dict.fromkeys(runs.SCORES), 'seed': seed, 'ap': ap, 'seconds': None}
        for seed, ap in enumerate((0.1, 0.2, 0.3, None))
    ]
    found = [table.make_row(name, {}, outcomes, {}), table.make_row('b', {}, [], {'loading': '?'})]
    split = 'the val split'
    return table.Table(
        'a CPU', '2', split, [0, 1, 2, 3], ['data'], {}, found, 'ResNet-18', '3 epochs', split
    )


def test_mean_spread_and_names_in_markdown():
    lines = formats.markdown(table_of('a|b_c\n_d_ <i>&amp;')).splitlines()
    assert lines[0] == '| config | AP | diverged | failed |'
    assert lines[2] == r'| a\|b_c \_d\_ \<i\>\&amp; | 20.0 ± 10.0 | 1 of 4 |  |'
    assert {'Equal in all rows: data.', 'On a CPU, with torch 2.'} <= set(lines)


def test_a_name_is_text_in_latex():
    lines = formats.latex(table_of(r'[a_b] 5% & \input{x}--')).splitlines()
    name = r'{[}a\_b] 5\% \& \textbackslash{}input\{x\}-{}-'
    assert name + r' & 20.0 $\pm$ 10.0 & 1 of 4 &  \\' in lines
    assert r'\begin{tabular}{lrll}' in lines


def test_a_large_latex_table_is_split_into_floats_that_fit():
    scores = dict.fromkeys(runs.SCORES, 0.5)
    outcomes = [dict(seed=seed, seconds=1, **scores) for seed in range(2)]
    many = [table.make_row(f'row{n}', {'gflops': 1}, outcomes, {}) for n in range(45)]
    text = formats.latex(replace(table_of('a'), rows=many), 'my_runs #2')
    floats = text.split(r'\begin{table*}')[1:]
    assert [part.count('\nrow') for part in floats] == [30, 15, 30, 15]
    assert ['GFLOPs' in part for part in floats] == [False, False, True, True]
    assert all(r'\resizebox' in part for part in floats)
    assert text.count(r'\label{tab:my-runs-2}') == 1 and text.count(r'\ref{tab:my-runs-2}') == 3


def test_a_name_is_text_and_a_number_is_a_number_in_csv():
    text = formats.csv(table_of('=1+1, "é"')).decode('utf-8-sig')
    titles, first, second = csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)
    assert titles == ['config', 'AP', 'AP std', 'diverged', 'failed', 'notes']
    assert first[:4] == ['\'=1+1, "é"', 20.0, 10.0, '1 of 4'] and 'On a CPU' in first[-1]
    assert second[:5] == ['b', '', '', '', 'loading']
