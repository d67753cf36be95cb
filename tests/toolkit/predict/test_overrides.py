"""A head's own way of predicting gets the same boxes here as under MMDetection."""

import numpy as np
import pytest
from helpers.deploy import save_lively_model

from retina_plugin.errors import UserError
from retina_plugin.toolkit.export.graph import build_graph
from retina_plugin.toolkit.predict.torch_network import TorchNetwork


@pytest.mark.parametrize('name', ['predict', 'predict_by_feat'])
def test_an_override_is_given_what_nms_leaves_and_is_not_exported(tmp_path, monkeypatch, name):
    def second_best(self, *args, **kwargs):
        return [found[1:2] for found in real(self, *args, **kwargs)]

    save_lively_model(path := tmp_path / 'model.pth')
    image = np.random.default_rng(0).integers(0, 255, (64, 96, 3), dtype=np.uint8)
    plain = TorchNetwork(path, device='cpu')
    decoding = plain.settings.decoding
    candidates = plain([image], decoding)[0].longer_than(decoding.min_size)
    wanted = plain.suppress(candidates, decoding).select(slice(1, 2))

    real = getattr(kind := type(plain.model.bbox_head), name)
    monkeypatch.setattr(kind, name, second_best)
    network = TorchNetwork(path, device='cpu')
    (found,) = network([image], decoding)
    assert len(found) == 1
    np.testing.assert_allclose(found.boxes, wanted.boxes, atol=1e-3)
    with pytest.raises(UserError, match='own NMS step'):
        build_graph(network.model, network.settings)
