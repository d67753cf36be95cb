"""The manual as written: its first commands run, and the rest parse, load or lead somewhere."""

import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import retina_plugin as rp
from retina_plugin.commands.cli import main, parse
from retina_plugin.commands.records import RECORDS
from retina_plugin.commands.tool import shipped_tools
from retina_plugin.config import build
from retina_plugin.config.catalog import load_config
from retina_plugin.data.demo import DEMOS, draw_demo
from retina_plugin.options import flag

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / 'README.md', ROOT / 'CHANGELOG.md', *sorted((ROOT / 'docs').glob('*.md'))]
each_page = pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
NOT_OURS = {
    *('--dry-run', '--gpus-per-node', '--gpus-per-task'),  # tools/install.py's and Slurm's.
    *('--val-annotations', '--image-max-side', '--snapshot', '--weights'),  # keras-retinanet's.
    '--score-thr',  # The changelog says that it is gone.
}
NARROW = """
model = dict(
    backbone=dict(options=dict(embed_dim=8, num_heads=1, img_size=56), init_cfg=None),
    neck=dict(in_channels=[128, 256, 256], out_channels=32),
    bbox_head=dict(in_channels=32, feat_channels=32, stacked_convs=1),
)
"""


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


def spans(page):
    """The code within sentences and tables."""
    prose = re.sub(r'```.*?```', '', page.read_text(encoding='utf-8'), flags=re.S)
    return re.findall(r'`([^`]+)`', prose)


def typed(page):
    """The words of each line that starts our program or a script of ours, from its name on."""
    lines = '\n'.join(blocks(page, 'sh')).replace('\\\n', ' ').splitlines()
    # In a sentence, `retina test` only names a command.
    for line in [*lines, *(span for span in spans(page) if len(span.split()) > 2 or '/' in span)]:
        if start := re.search(
            r'(?<!\S)(retina |(?<=-m )retina_plugin |(tools|benchmarks)/\w)', line
        ):
            yield shlex.split(line[start.start() :], comments=True)


def record_for(program, *words):
    """What the command line makes of the words, or None for a script with flags of its own."""
    if program.startswith('retina'):
        return parse(RECORDS[words[0]], words[1:])
    source = (ROOT / program).read_text(encoding='utf-8')
    if script := re.fullmatch(r'tools/(dist_)?(train|test)\.\w+', program):
        words = list(words)
        if script[1] and words:
            assert words.pop(1 + (script[2] == 'test')).isdigit()  # The number of processes.
        return parse(RECORDS[script[2]], words) if words else None
    if 'retina_plugin.commands' not in source:
        assert all(f"'{word}'" in source for word in words if word.startswith('--')), program
    return None


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with a little demo data. The default config is narrowed, and downloads nothing."""
    data = tmp_path / 'my_data'
    draw_demo(replace(DEMOS['demo'], train_images=8, val_images=3), data)
    (tmp_path / 'new_photos').mkdir()
    photo = next(path for path in (data / 'val').iterdir() if path.suffix != '.json')
    shutil.copy(photo, tmp_path / 'new_photos')
    shutil.copy(photo, tmp_path / 'photo.jpg')
    (tmp_path / 'narrow.py').write_text(
        f"_base_ = 'retina_plugin::{build.DEFAULT_CONFIG}.py'\n{NARROW}"
        'auto_epochs = dict(images=1, power=2, least=2, validations=1)\n'
    )
    monkeypatch.setattr(build, 'DEFAULT_CONFIG', str(tmp_path / 'narrow.py'))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize('page', ['README.md', 'docs/start.md'])
def test_the_commands_lead_to_an_exported_model(desk, page):
    lines = [line for block in blocks(page, 'sh') for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith('retina ')]
    assert [words[1] for words in commands] == ['check', 'train', 'test', 'predict', 'export']
    assert [main(words[1:]) for words in commands] == [0] * 5
    assert len(os.listdir(desk / 'found/drawn')) == 1
    assert rp.Detector(desk / 'model.onnx').classes == rp.check('my_data').classes


def test_training_ends_with_a_command_for_the_other_recipe(desk, monkeypatch):
    monkeypatch.setattr('retina_plugin.commands.advice.DEFAULT_CONFIG', 'narrow')

    def suggested(*config, **more):
        lines = str(rp.train(*config, data='my_data', epochs=1, **more)).splitlines()
        commands = [line.partition(': ')[2] for line in lines if line.startswith('For ')]
        return [record_for(*shlex.split(command)) for command in commands]

    faster, more_accurate = suggested(work_dir='a run', augment='none')
    assert faster.augment == more_accurate.augment == 'none'
    assert (faster.config, faster.teacher) == ('fast', 'a run/model.pth')
    assert more_accurate.config == 'accurate'
    small = dict(image_size=128, cfg_options={'model.backbone.init_cfg': None})
    assert [command.config for command in suggested('fast', **small)] == ['default']
    assert not suggested('fast', teacher=faster.teacher, **small)


def test_the_python_example_does_too(desk):
    (program,) = blocks('docs/start.md', 'python')
    exec(program, {})
    assert all((desk / name).exists() for name in ('drawn.jpg', 'model.onnx', 'scores/errors.html'))


@each_page
def test_every_command_parses_and_names_what_is_shipped(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in typed(page):
        record = record_for(*words)
        if isinstance(record, RECORDS['tool']):
            assert record.name in shipped_tools(), words
        for name in getattr(record, 'configs', [getattr(record, 'config', None) or 'NONE']):
            if not name.isupper() and not name.startswith(('my_', 'run/')):  # Not the reader's own.
                assert Path(rp.config_path(name)).is_file(), words


@each_page
def test_every_flag_in_a_sentence_exists(page):
    options = [each for record in RECORDS.values() for each in record.options().items()]
    known = {word for name, option in options for word in option.flags or [flag(name)]}
    named = {
        word for span in spans(page) if span[0] == '-' for word in re.findall(r'--[\w-]+', span)
    }
    assert named - NOT_OURS <= known


@each_page
def test_every_program_compiles_and_every_config_loads(page, tmp_path):
    for number, block in enumerate(blocks(page, 'python')):
        compile(block, f'{page.name}, block {number}', 'exec')
        # tests/models/test_extending.py loads the one that needs the reader's own parts.
        if re.search(r'^(_base_ =|with read_base)', block, re.M) and 'my_parts' not in block:
            (path := tmp_path / f'block_{number}.py').write_text(block, encoding='utf-8')
            assert load_config(path).model.bbox_head


@each_page
def test_code_blocks_say_their_language(page):
    """The tests above would pass over one that did not."""
    fences = re.findall(r'^ *```(.*)', page.read_text(encoding='utf-8'), re.M)
    assert set(fences[::2]) <= {'sh', 'python', 'text'}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r'\]\((?!http)([^)]+)\)', page.read_text(encoding='utf-8')):
        name, _, anchor = link.partition('#')
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r'^#+ (.*)', target.read_text(encoding='utf-8'), re.M)
            assert anchor in [re.sub(r'[^\w -]', '', h).lower().replace(' ', '-') for h in headings]
