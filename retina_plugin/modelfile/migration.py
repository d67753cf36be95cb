"""Opening a checkpoint, and bringing one that an earlier release wrote to the newest format."""

import os
from typing import Any

from retina_plugin.compat.safe_load import load_checkpoint
from retina_plugin.config.lookup import dicts_in
from retina_plugin.files import StrPath
from retina_plugin.runtime.formats import FORMAT_VERSION, before_seen, require_known_format


def open_checkpoint(path: StrPath) -> dict[str, Any]:
    """What a model.pth or a checkpoint holds, in the newest format. Another library's is as it is.

    Raises:
        UserError: It is missing, damaged or unsafe, or of a newer format.
    """
    checkpoint = load_checkpoint(path)
    version = checkpoint.get('format_version', FORMAT_VERSION)
    require_known_format(version, os.fspath(path))
    if version < FORMAT_VERSION:
        _migrate(checkpoint)
    return checkpoint


def _migrate(checkpoint: dict[str, Any]) -> None:
    """Each step goes by what the file holds, as format 1 was written by several releases."""
    checkpoint['format_version'] = FORMAT_VERSION
    if 'seen' not in checkpoint:
        checkpoint.update(before_seen(checkpoint.get('thresholds') or {}))
    config = checkpoint.get('config')
    if not isinstance(config, dict):
        return
    image_size = config.pop('image_size_flag', None)
    if image_size:
        config.setdefault('model_input', dict(size=image_size))
    for part in list(dicts_in(config.get('model'))):
        _migrate_head(part)


def _migrate_head(head: dict[str, Any]) -> None:
    head.pop('sampled_backward', None)  # It changed only the gradient.
    loss = head.get('loss_cls')
    has_soft_targets = head.get('soft_target') or head.get('label_smoothing')
    if has_soft_targets and isinstance(loss, dict) and loss.get('type') == 'CutoffFocalLoss':
        loss.setdefault('quality', False)  # The default then.
