"""The loss and its derivative, worked by hand and evaluated in float64 with numpy."""

import numpy as np
import torch


def formula(logits, targets, gamma=2.0, alpha=0.25, cutoff=0.5, quality=False):
    x, y = logits.detach().double().cpu().numpy(), targets.double().cpu().numpy()
    p, q = 1 / (1 + np.exp(-x)), 1 / (1 + np.exp(x))
    a, b = (1.0, 1.0) if alpha is None else (np.array(alpha), 1 - np.array(alpha))
    cross_entropy = y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x)
    weight = np.where(y > cutoff, a * q**gamma, b * p**gamma)
    log_slope = np.where(y > cutoff, -gamma * p, gamma * q)
    if quality:
        weight = np.where(y > cutoff, a, b) * np.abs(y - p) ** gamma
        log_slope = gamma * p * q / np.where(p == y, np.inf, p - y)
    slope = weight * (log_slope * cross_entropy + (1 - y) * p - y * q)
    return torch.from_numpy(weight * cross_entropy), torch.from_numpy(slope)
