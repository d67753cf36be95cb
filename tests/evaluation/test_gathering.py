import multiprocessing
import os

import pytest
import torch.distributed as dist
from helpers.scoring import A, B, sample

from retina_plugin.evaluation.metric import RetinaMetric


def node(rank, folder):
    os.chdir(folder / str(rank))
    dist.init_process_group('gloo', (folder / 'meeting').as_uri(), rank=rank, world_size=2)
    metric = RetinaMetric(collect_device='cpu')
    metric.dataset_meta = dict(classes=['cat'])
    # Of three images only the second is found. The sampler repeats the first, to fill rank 1.
    missed, hit = sample([(A, 0)], []), sample([(B, 0)], [(B, 0, 0.9)])
    metric.process({}, [hit if rank else missed, missed])
    assert metric.evaluate(3)['coco/bbox_mAP'] == pytest.approx(34 / 101)


@pytest.mark.skipif(not hasattr(os, 'fork'), reason='forks, to spare two imports of torch')
def test_nodes_need_no_shared_working_folder(tmp_path):
    fork = multiprocessing.get_context('fork')
    nodes = [fork.Process(target=node, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for rank, each in enumerate(nodes):
        (tmp_path / str(rank)).mkdir()
        each.start()
    for each in nodes:
        each.join(120)
    assert [each.exitcode for each in nodes] == [0, 0]
    assert not list(tmp_path.glob('*/*'))
