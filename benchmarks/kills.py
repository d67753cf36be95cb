"""SIGKILL a training run again and again, and see that no finished checkpoint is lost.

With --two-nodes, kill one rank of a job of two torchrun nodes on loopback. Linux, CPU only.
"""

import argparse
import multiprocessing
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1')

import psutil  # noqa: E402
import torch  # noqa: E402
import torch._dynamo  # noqa: E402  (each run's optimiser would import it afresh)

from retina_plugin.commands.cli import main as retina  # noqa: E402

HERE = Path(__file__).resolve().parent


def flags(work: Path, epochs: int) -> list[str]:
    """Epochs of two steps, so that much of the run goes on saving."""
    return [
        *('--data', 'demo', '--epochs', str(epochs), '--work-dir', str(work), '--resume'),
        *('--cfg-options', 'train_dataloader.num_batch_per_epoch=2', 'log_level=ERROR'),
        *('default_hooks.checkpoint.max_keep_ckpts=1', 'train_cfg.val_interval=1000'),
    ]


def fork_run(work: Path, epochs: int) -> multiprocessing.process.BaseProcess:
    argv = ['train', str(HERE / 'tiny_config.py'), *flags(work, epochs)]
    process = multiprocessing.get_context('fork').Process(target=lambda: sys.exit(retina(argv)))
    process.start()
    return process


def newest_epoch(work: Path) -> int:
    found = (re.fullmatch(r'epoch_(\d+)\.pth', name) for name in os.listdir(work))
    return max((int(match[1]) for match in found if match), default=0)


def run_to_end(work: Path, epochs: int) -> dict[str, torch.Tensor]:
    process = fork_run(work, epochs)
    process.join()
    assert process.exitcode == 0
    return torch.load(work / f'epoch_{epochs}.pth', weights_only=True)['state_dict']


def kill_repeatedly(root: Path, kills: int, seed: int) -> None:
    rng, work, epochs = random.Random(seed), root / 'killed', 3 * kills
    work.mkdir()
    finished = during_saves = 0
    for kill in range(kills):
        process = fork_run(work, epochs)
        # Wait for a save to start. Then strike within it, or at any time in the next epoch or so.
        while process.is_alive() and not list(work.glob(f'.epoch_*.{process.pid}.tmp')):
            time.sleep(0.001)
        deadline = time.monotonic() + rng.uniform(0, 0.02 if kill % 2 else 0.3)
        while time.monotonic() < deadline:
            finished = max(finished, newest_epoch(work))
            time.sleep(0.001)
        process.kill()
        process.join()
        assert process.exitcode == -9, 'The run ended before it was killed.'
        during_saves += bool(list(work.glob(f'.*.{process.pid}.tmp')))
        whole = [torch.load(p, weights_only=True)['meta']['epoch'] for p in work.glob('epoch_*')]
        assert max(whole, default=0) >= finished, f'Kill {kill + 1} lost epoch {finished}.'
        finished = max(whole, default=0)
    print(f'{kills} kills, {during_saves} inside a write, over {finished} epochs: none lost.')
    ours, unbroken = run_to_end(work, epochs), run_to_end(root / 'unbroken', epochs)
    torch.testing.assert_close(ours, unbroken, rtol=0, atol=0)
    print(f"After {epochs} epochs the weights equal an unbroken run's, bit for bit.")


def start_nodes(work: Path, epochs: int) -> list[subprocess.Popen]:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        port = str(probe.getsockname()[1])
    command = [HERE.parent / 'tools/dist_train.sh', HERE / 'tiny_config.py', '1']
    env = {**os.environ, 'PYTHON': sys.executable, 'NNODES': '2', 'GLOO_SOCKET_IFNAME': 'lo'}
    env.update(MASTER_ADDR='127.0.0.1', PORT=port)
    return [
        subprocess.Popen([*command, *flags(work, epochs)], env={**env, 'NODE_RANK': str(node)})
        for node in range(2)
    ]


def kill_one_node(work: Path, epochs: int = 20) -> None:
    nodes = start_nodes(work, epochs)
    while newest_epoch(work) < 3:
        assert all(node.poll() is None for node in nodes), 'The job ended early.'
        time.sleep(0.01)
    for rank in psutil.Process(nodes[1].pid).children():
        rank.kill()
    killed = time.monotonic()
    assert nodes[0].wait(600) != 0
    seconds, reached = time.monotonic() - killed, newest_epoch(work)
    nodes[1].wait(600)
    assert [node.wait(600) for node in start_nodes(work, epochs)] == [0, 0]
    assert newest_epoch(work) == epochs and (work / 'model.pth').exists()
    print(f'The other node ended {seconds:.0f} s after the kill.')
    print(f'The job resumed from epoch {reached} and finished epoch {epochs}.')


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--kills', type=int, default=30)
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--two-nodes', action='store_true')
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.two_nodes:
            kill_one_node(Path(folder))
        else:
            kill_repeatedly(Path(folder), args.kills, args.seed)
