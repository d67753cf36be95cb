"""Counting the operations that torch launches for a piece of work."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Operations(TorchDispatchMode):
    """Within it, `counts` gathers each of torch's operations that is not a view, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def operations_of(work: Callable[[], Any]) -> Counter[str]:
    """What the second call of `work` launches. The first fills the caches."""
    work()
    with Operations() as seen:
        work()
    return seen.counts
