"""Running a model in training over some images, unseen by the run's hooks and metrics."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from mmengine.dataset import DefaultSampler, pseudo_collate
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from retina_plugin.evaluation.loops import UnpaddedValLoop
from retina_plugin.evaluation.records import ImageResult, result_of


class _Gather(BaseMetric):
    default_prefix = 'all'

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [result_of(sample, needs_truth=False) for sample in data_samples]

    def compute_metrics(self, results: list[ImageResult]) -> dict[str, Any]:
        return dict(found=results)


def look_at(runner: Runner, dataset: Any) -> list[ImageResult]:
    """What validation would find in each image of a data set. Ranks share them, and all get it."""
    settings = runner.val_dataloader if runner.val_loop else None
    loader = DataLoader(
        dataset,
        getattr(getattr(settings, 'batch_sampler', None), 'batch_size', 1),
        sampler=DefaultSampler(dataset, shuffle=False, seed=0),
        num_workers=getattr(settings, 'num_workers', 0),
        collate_fn=pseudo_collate,
        worker_init_fn=getattr(settings, 'worker_init_fn', None),
    )
    quiet = SimpleNamespace(
        model=runner.model,
        cfg=runner.cfg,
        visualizer=SimpleNamespace(),
        call_hook=lambda *args, **kwargs: None,
    )
    gather = Evaluator(_Gather(collect_device='gpu'))  # That is, through the process group.
    return UnpaddedValLoop(quiet, loader, gather).run()['all/found']
