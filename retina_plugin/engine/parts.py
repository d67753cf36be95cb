"""Finding things inside a runner."""

from typing import Any, TypeVar

from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner
from torch import nn

T = TypeVar('T')


def bare_model(runner: Runner) -> Any:
    """The detector, without its distributed or test-time-augmentation wrappers."""
    model: nn.Module = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.get_submodule('module')
    return model


def hooks_of(runner: Runner, kind: type[T]) -> list[T]:
    """The runner's hooks of one class."""
    return [hook for hook in runner.hooks if isinstance(hook, kind)]
