import pytest

from retina_plugin.benchmarking.operations import rest_of_step
from retina_plugin.benchmarking.steps import covered
from retina_plugin.config.catalog import load_config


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
