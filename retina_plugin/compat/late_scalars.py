"""Fault: MMEngine reads each logged tensor at once, so at every step the host waits for a GPU."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from mmengine import MessageHub
from torch import Tensor

_MOST_WAITING = 10_000  # For a run that has no logger.


class _Update(NamedTuple):
    key: str
    value: Tensor
    settings: tuple[int, bool]


class _LateHub(MessageHub):
    """Keeps logged tensors on their device until someone asks for one of them."""

    _waiting: list[_Update | Callable[[], None]]
    _late_keys: set[str]

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        # A key's first value is read at once, which gives the key its place in the log's lines.
        if torch.is_tensor(value) and value.numel() == 1 and key in self._log_scalars:
            self._waiting.append(_Update(key, value.detach().clone(), (count, resumed)))
            self._late_keys.add(key)
            if len(self._waiting) >= _MOST_WAITING:
                catch_up(self)
            return
        if key in self._late_keys:
            catch_up(self)
        super().update_scalar(key, value, count, resumed)

    def get_scalar(self, key: str) -> Any:
        if key in self._log_scalars and key not in self._late_keys:
            return self._log_scalars[key]
        return super().get_scalar(key)

    @property
    def log_scalars(self) -> Any:
        catch_up(self)
        return self._log_scalars

    def state_dict(self) -> dict:
        catch_up(self)
        return super().state_dict()


def install(hub: Any) -> None:
    """Have this hub read tensors late. It stays the one that `get_current_instance` gives."""
    if type(hub) is MessageHub:
        hub.__class__, hub._waiting, hub._late_keys = _LateHub, [], set()


def when_read(hub: MessageHub, look: Callable[[], None]) -> None:
    """Call `look` once the values logged so far have been read. It sees none that came later."""
    if isinstance(hub, _LateHub) and hub._waiting:
        hub._waiting.append(look)
    else:
        look()


def catch_up(hub: MessageHub) -> None:
    """Read all that is waiting, in one copy for each kind of tensor."""
    if not isinstance(hub, _LateHub):
        return
    waiting, hub._waiting, hub._late_keys = hub._waiting, [], set()
    kinds = defaultdict(list)
    for entry in waiting:
        if isinstance(entry, _Update):
            kinds[entry.value.device, entry.value.dtype].append(entry.value.reshape(()))
    numbers = {kind: iter(torch.stack(values).tolist()) for kind, values in kinds.items()}
    for entry in waiting:
        if isinstance(entry, _Update):
            number = next(numbers[entry.value.device, entry.value.dtype])
            hub.update_scalar(entry.key, number, *entry.settings)
        else:
            entry()
