import weakref

import torch

from retina_plugin.ops.focal import Focal


def test_a_schedule_for_alpha_does_not_keep_every_steps_tensors():
    like = torch.zeros(1)
    first_alpha = weakref.ref(Focal(alpha=(0.123,)).alphas(like)[0])
    assert Focal(alpha=(0.123,)).alphas(like)[0] is first_alpha()
    for step in range(2000):
        Focal(alpha=(0.5 + step / 10_000,)).alphas(like)
    assert first_alpha() is None
