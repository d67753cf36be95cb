"""The hook through which a tool adds to a run. The engine knows no such tool by name."""

from collections.abc import Iterable
from typing import Any, ClassVar

from mmengine.hooks import Hook
from mmengine.runner import Runner


class RunExtension(Hook):
    """A hook that changes what a run learns from. A subclass overrides what concerns it.

    Attributes:
        flag: The flag of `retina train` that adds it, for messages.
        changes_scores: It takes part in every validation, even of weights from outside the run.
    """

    flag: ClassVar[str]
    changes_scores: ClassVar[bool] = False

    def check(self, runner: Runner) -> None:
        """Raise a UserError if it does not suit the run. No file has been changed yet."""

    def widen_seen(self, runner: Runner, seen: Any) -> Any:
        """The images that must not be scored: those of `seen`, and any that it has learned from."""
        return seen

    def pictures(self) -> Iterable[Any]:
        """The images that it adds to the run, as `unseen.pictures_in` gives a data set's."""
        return ()

    def marks(self) -> list[bytes]:
        """All of its own that the validation scores and thresholds depend on."""
        return []
