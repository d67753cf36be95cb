"""The rows of speed.py that time a part of a real training command, ours or MMDetection's own."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matplotlib
import mmdet
from speed_hooks import MARK

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
STOCK_FILES = Path(mmdet.__file__).parent / '.mim'
CONFIGS = {
    'stock': STOCK_FILES / 'configs/retinanet/retinanet_r50_fpn_1x_coco.py',
    'ours': ROOT / 'configs/retinanet_r50_fpn_focal.py',
}
# On mmcv-lite, MMDetection can be imported only after this package.
_RUN_STOCK = (
    'import retina_plugin, runpy; '
    f'runpy.run_path({str(STOCK_FILES / "tools/train.py")!r}, run_name="__main__")'
)
COMMANDS = {'stock': ['-c', _RUN_STOCK], 'ours': [str(ROOT / 'tools/train.py')]}

NO_DOWNLOAD = dict(backbone=dict(init_cfg=None))
NARROW_HEAD = dict(in_channels=8, feat_channels=8, stacked_convs=1)
NARROW = dict(
    backbone=dict(base_channels=4, init_cfg=None),
    neck=dict(in_channels=[16, 32, 64, 128], out_channels=8),
    bbox_head=NARROW_HEAD,
)
NO_BACKBONE = dict(
    backbone=dict(_delete_=True, type='NoiseBackbone', channels=2),
    neck=dict(in_channels=[2, 2, 2, 2], out_channels=8),
    bbox_head=NARROW_HEAD,
)


def figure_of(contender: str, data: Path, hook: dict, **settings) -> float:
    """Start a training command in the folder `data`, and end it once `hook` has its figure.

    Args:
        settings: What to change in the contender's config.
    """
    with tempfile.TemporaryDirectory() as work:
        if hook['type'] == 'TimeToFirstStep':
            hook = dict(hook, started=time.time())
        config = Path(work, 'timed.py')
        settings = dict(
            _base_=str(CONFIGS[contender]),
            custom_imports=dict(imports=['retina_plugin', 'speed_hooks']),
            custom_hooks=[hook],
            **settings,
        )
        config.write_text(''.join(f'{key} = {value!r}\n' for key, value in settings.items()))
        environment = dict(
            os.environ,
            PYTHONPATH=os.pathsep.join([str(ROOT), str(HERE), *sys.path]),
            XDG_CACHE_HOME=f'{work}/cache',  # Each run is the first on its data.
            MPLCONFIGDIR=matplotlib.get_cachedir(),
        )
        with subprocess.Popen(
            [sys.executable, *COMMANDS[contender], config, '--work-dir', f'{work}/run'],
            cwd=data,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as command:
            try:
                return _read_figure(contender, command.stdout)
            finally:
                os.killpg(command.pid, signal.SIGKILL)


def _read_figure(contender: str, output) -> float:
    lines = []
    for line in output:
        if line.startswith(MARK):
            return float(line.removeprefix(MARK))
        lines.append(line)
    raise SystemExit(f'{"".join(lines[-40:])}\nThe command of {contender} ended with no figure.')
