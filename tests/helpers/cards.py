"""A stand-in for a GPU. It computes on the CPU, and counts its memory in images."""

import os
from unittest import mock

import torch

from retina_plugin.commands.cli import main
from retina_plugin.engine.fitting.card import Card

FULL_CARD = (
    torch.OutOfMemoryError('The stand-in is full.'),
    RuntimeError('GET was unable to find an engine to execute this computation'),
    RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`'),
    RuntimeError('CUDA error: out of memory'),
)


class StandInCard(Card):
    """A card with as much memory as a test asks for.

    Args:
        images: How many images a step has room for, whatever their size.
        spills: It never runs out, as Windows' driver does not, and only reports a higher peak.
        error: What it raises when it is full.
    """

    device = 'cpu'
    name = 'Stand-in 1000'
    fastest_precision = 'bfloat16'
    _IMAGE = 2**30

    def __init__(self, images=64, tensor_cores=True, spills=False, error=FULL_CARD[0]):
        self.error = error
        self.images = images
        self.spills = spills
        self.tried = []  # The shape of each batch.
        if not tensor_cores:
            self.fastest_precision = 'float32'

    def usable_memory(self):
        return int((self.images + 0.5) * self._IMAGE / 0.85)

    def peak_memory(self, work):
        def note_batch(module, given):
            if type(module).__name__.endswith('ResNet'):
                self.tried.append(tuple(given[0].shape))
                if len(given[0]) > self.images and not self.spills:
                    raise self.error

        with torch.nn.modules.module.register_module_forward_pre_hook(note_batch):
            work()
        return self.tried[-1][0] * self._IMAGE

    def tidy(self):
        pass


def using(card):
    return mock.patch('retina_plugin.engine.fitting.run.current_card', return_value=card)


def main_on_unlike_cards(argv):
    """Rank 1 has the older and smaller card."""
    is_first = os.environ['RANK'] == '0'
    with using(StandInCard() if is_first else StandInCard(images=3, tensor_cores=False)):
        return main(argv)
