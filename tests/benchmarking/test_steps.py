from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import HOOKS, MODELS
from mmengine import MessageHub
from mmengine.hooks import RuntimeInfoHook
from mmengine.optim import build_optim_wrapper

from retina_plugin.benchmarking.operations import operations_of
from retina_plugin.benchmarking.steps import covered
from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.compat import late_scalars
from retina_plugin.config.catalog import load_config
from retina_plugin.engine.hooks.divergence import DivergenceHook
from retina_plugin.engine.safeguards import add_safeguards
from retina_plugin.ops.fast.paths import gpu_path


def rest_of_step(cfg, images):
    """The operations around the pass on a GPU's path, part by part, with EMA added."""
    cfg.custom_hooks = [dict(type='EMAHook')]
    add_safeguards(cfg)
    hub = MessageHub('counting')
    late_scalars.install(hub)
    hooks = [RuntimeInfoHook(), DivergenceHook(interval=1000)]
    model = MODELS.build(cfg.model).train()
    ema = HOOKS.build(cfg.custom_hooks[0])
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    wrapper.message_hub = hub
    runner = SimpleNamespace(model=model, optim_wrapper=wrapper, message_hub=hub, epoch=0, iter=0)
    batch = synthetic_batch(images, (60, 90), 7, 1)
    logged = dict.fromkeys(('loss', 'loss_cls', 'loss_bbox'), torch.ones(()))
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None
    loss = torch.ones((), requires_grad=True)
    parts = {
        'preprocessor': lambda: model.data_preprocessor(batch, True),
        'optimiser': wrapper.optimizer.step,
        'guard and clipping': lambda: wrapper.update_params(loss),
        'EMA': lambda: ema.after_train_iter(runner, 0),
        'logging': lambda: [hook.after_train_iter(runner, 0, batch, logged) for hook in hooks],
    }
    wrapper.optimizer.step = wrapper.zero_grad = lambda: None  # The first has its own count.
    with gpu_path():
        ema.before_run(runner)
        return {name: operations_of(work).total() for name, work in parts.items()}


@pytest.mark.parametrize(
    ('name', 'optimiser'), [('retinanet_r50_fpn_focal', 10), ('retinanet_r18_fpn_focal_photo', 120)]
)
def test_the_rest_of_a_step_launches_few_operations(name, optimiser):
    cfg = load_config(name)
    if optimiser == 10:  # AdamW's count does not depend on the widths. Muon's does.
        cfg.model.backbone.base_channels = 4
        cfg.model.neck.update(in_channels=[16, 32, 64, 128], out_channels=8)
        cfg.model.bbox_head.update(in_channels=8, feat_channels=8)
    most = {'preprocessor': 25, 'guard and clipping': 25, 'EMA': 10, 'logging': 10}
    for part, count in rest_of_step(cfg, 4).items():
        assert 0 < count <= most.get(part, optimiser), part


def test_kernels_that_overlap_count_once():
    assert covered([(10, 12), (0, 5), (1, 2), (4, 7)]) == 9
