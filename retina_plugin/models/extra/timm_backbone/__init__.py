"""Backbones from timm."""

from retina_plugin.models.extra.timm_backbone.backbone import TimmBackbone

__all__ = ['TimmBackbone']
