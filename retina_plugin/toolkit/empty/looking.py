"""Running a model in training over some images, unseen by the run's hooks and metrics."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from mmengine.dataset import DefaultSampler, pseudo_collate
from mmengine.evaluator import BaseMetric, Evaluator
from torch import nn
from torch.utils.data import DataLoader

from retina_plugin.evaluation.loops import UnpaddedValLoop
from retina_plugin.evaluation.records import ImageResult, result_of


class _Gather(BaseMetric):
    default_prefix = 'all'

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [result_of(each, needs_truth=False) for each in data_samples]

    def compute_metrics(self, results: list[ImageResult]) -> dict[str, Any]:
        return dict(found=results)


def look_at(model: nn.Module, dataset: Any, settings: DataLoader | None) -> list[ImageResult]:
    """What validation would find in each of a data set's images. Ranks share them, and all get it.

    Args:
        settings: The loader whose batch size and number of workers to use.
    """
    loader = DataLoader(
        dataset,
        getattr(getattr(settings, 'batch_sampler', None), 'batch_size', 1),
        sampler=DefaultSampler(dataset, shuffle=False, seed=0),
        num_workers=getattr(settings, 'num_workers', 0),
        collate_fn=pseudo_collate,
        worker_init_fn=getattr(settings, 'worker_init_fn', None),
    )
    quiet = SimpleNamespace(
        model=model, visualizer=SimpleNamespace(), call_hook=lambda *args, **kwargs: None
    )
    gather = Evaluator(_Gather(collect_device='gpu'))  # That is, through the process group.
    return UnpaddedValLoop(quiet, loader, gather).run()['all/found']
