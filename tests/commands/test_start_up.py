"""Importing costs what is used. Each test looks at the modules of a new interpreter."""

import json
import re
import subprocess
import sys
from pathlib import Path

from retina_plugin.commands.records import RECORDS

ROOT = Path(__file__).parents[2]


def run(script):
    """What the script printed, and the modules that it imported."""
    script += '\nimport json, sys; print(json.dumps(list(sys.modules)))'
    done = subprocess.run([sys.executable, '-c', script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *printed, modules = done.stdout.splitlines()
    return '\n'.join(printed) + done.stderr, set(json.loads(modules))


def test_help_and_mistyped_flags_import_no_large_library():
    lines = [['--help'], ['--version'], ['train', '--epoks', '3'], ['train', '--epochs', '0']]
    lines += [[name, '--help'] for name in RECORDS]
    printed, modules = run(
        'import contextlib\n'
        'from retina_plugin.commands.cli import main\n'
        f'for line in {lines}:\n'
        '    with contextlib.suppress(SystemExit):\n'
        '        main(line)'
    )
    assert 'unrecognized arguments: --epoks' in printed
    assert '--epochs must be a whole number' in printed
    assert printed.count('usage: retina') == len(RECORDS) + 2
    assert not modules & {'torch', 'mmengine', 'mmcv', 'mmdet', 'cv2', 'matplotlib', 'rasterio'}


def test_a_stock_config_with_our_loss_loads_no_reader_report_exporter_or_command(tmp_path):
    config = tmp_path / 'mine.py'
    config.write_text(
        "custom_imports = dict(imports=['retina_plugin'])\nloss = dict(type='CutoffFocalLoss')"
    )
    printed, modules = run(
        'from mmengine import Config\n'
        'from mmdet.registry import MODELS\n'
        f'print(type(MODELS.build(Config.fromfile({str(config)!r}).loss)))'
    )
    assert 'retina_plugin.models.loss.CutoffFocalLoss' in printed
    folders = {name.split('.')[1] for name in modules if name.startswith('retina_plugin.')}
    assert folders <= {'about', 'compat', 'errors', 'messages', 'models', 'ops', 'registries'}
    assert 'torchvision' not in modules  # It alone takes a second.


def test_every_part_is_found_by_a_registry_that_was_in_use_before_the_import():
    decorated = r"^@([A-Z_]+)\.register_module\((?:name='(\w+)')?\)\n(?:@.*\n)*class (\w+)"
    parts = [
        (registry, given_name or class_name)
        for path in ROOT.glob('retina_plugin/**/*.py')
        for registry, given_name, class_name in re.findall(decorated, path.read_text('utf-8'), re.M)
    ]
    assert len(parts) > 40
    # A part is looked for in the modules that its own registry lists, whatever else is imported.
    printed, modules = run(
        'import mmengine.registry\n'
        'from mmdet import registry\n'
        "assert mmengine.registry.RUNNERS.get('RetinaRunner') is None\n"
        'import retina_plugin\n'
        "assert mmengine.registry.RUNNERS.get('RetinaRunner')\n"
        f'for kind, name in {parts}:\n'
        '    owner = getattr(registry, kind)\n'
        '    module = owner.get(name).__module__\n'
        "    assert module.startswith(tuple(owner._locations)), f'{module} is not listed'\n"
        "print('found')"
    )
    assert 'found' in printed
    unwanted = re.compile(r'retina_plugin\..*\b(readers|reports|export|commands)\b')
    assert not list(filter(unwanted.match, modules))
