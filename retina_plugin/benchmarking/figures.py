"""The paper's figures, for one model and its data."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from retina_plugin.benchmarking.margins import Groups
from retina_plugin.evaluation.plots import save_figure
from retina_plugin.ops.focal import Focal, focal_loss

GAMMAS = (0.0, 0.5, 1.0, 2.0, 5.0)
_LOSSES = {'cross entropy': (0.0, 0.5), 'focal loss': (2.0, 0.25)}  # gamma and alpha


def draw_loss_curves(path: Path) -> None:
    """The paper's figure 1: loss against the probability of the right answer."""
    figure = Figure((6, 4), layout='constrained')
    axes = figure.subplots()
    p = torch.linspace(0.005, 0.999, 400)
    for gamma in GAMMAS:
        loss = focal_loss(p.logit(), torch.ones_like(p), Focal(gamma, None))
        axes.plot(p, loss, label=f'γ = {gamma:g}')
    axes.set(xlabel='$p_t$', ylabel='loss', xlim=(0, 1), ylim=(0, 5))
    axes.legend()
    save_figure(figure, path)


def draw_cumulative_loss(groups: Groups, path: Path) -> dict[str, Any]:
    """The paper's figure 4. Returns the share of each group's loss in its hardest samples."""
    figure = Figure((10, 4), layout='constrained')
    hardest = {}
    for axes, (name, margins) in zip(figure.subplots(1, 2), vars(groups).items()):
        shares = {}
        for gamma in GAMMAS:
            samples, loss = margins.cumulative(gamma)
            axes.plot(samples, loss, label=f'γ = {gamma:g}')
            shares[f'gamma {gamma:g}'] = {
                f'hardest {part:.0%}': 1 - float(np.interp(1 - part, samples, loss))
                for part in (0.01, 0.2)
            }
        count = int(margins.counts.sum())
        hardest[name] = {'samples': count, **shares}
        axes.set(
            title=f'{count:,} {name} samples',
            xlabel='share of samples, easiest first',
            ylabel='share of their loss',
        )
        axes.legend()
    save_figure(figure, path)
    return hardest


def draw_initial_shares(found: dict[str, Groups], path: Path) -> dict[str, float]:
    """Who the loss comes from at step 1. Returns the object samples' share in each setting."""
    shares = {
        f'{loss}, {start}': found[start].object_share(*settings)
        for loss, settings in _LOSSES.items()
        for start in ('no prior', 'prior')
    }
    figure = Figure((8, 3.2), layout='constrained')
    axes = figure.subplots()
    objects = np.array(list(shares.values()))
    names = [f'{name}\n(objects: {share:.2%})' for name, share in shares.items()]
    axes.barh(names, objects, label='object')
    axes.barh(names, 1 - objects, left=objects, label='background', color='silver')
    axes.set(xlabel='share of the loss at initialisation', xlim=(0, 1))
    axes.invert_yaxis()
    figure.legend(loc='outside upper right', ncols=2)
    save_figure(figure, path)
    return shares
