"""Saving and stopping on SIGTERM or Ctrl-C, on all ranks at the same step."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine import dist
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner

from retina_plugin.engine.checkpoints.hook import checkpoint_hooks
from retina_plugin.engine.parts import hooks_of

# Over NCCL, ranks compare notes this often, and read the answer the next time, when it is there.
_NCCL_INTERVAL = 5


class Interrupted(SystemExit):
    """The run saved and stopped. The status is 128 plus the signal's number, as in a shell."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


@HOOKS.register_module()
class InterruptHook(Hook):
    """Ends the step under way, saves through `SafeCheckpointHook` and raises `Interrupted`.

    One rank's signal stops them all. A second Ctrl-C stops at once, without saving.
    """

    priority = 'LOWEST'  # The schedulers and EMA must have had their turn.

    def __init__(self) -> None:
        self._signal = 0
        self._replaced: dict[int, Any] = {}
        self._active = False
        self._val_polls: set[int] = set()  # Batches at which ranks have yet to compare notes.
        self._answer: Callable[[], int] = lambda: 0

    def before_train(self, runner: Runner) -> None:
        self._active = bool(checkpoint_hooks(runner))
        if not self._active or threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGINT):
            self._replaced[number] = signal.signal(number, self._on_signal)
        for loop in filter(None, (runner.train_loop, runner.val_loop)):
            loader = loop.dataloader
            loader.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn)

    def after_train(self, runner: Runner) -> None:
        self.release()

    def release(self) -> None:
        """Put the earlier signal handlers back."""
        self._active = False
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def _on_signal(self, number: int, frame: Any) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if number := self._agreed_signal(runner.iter):
            self._stop(runner, runner.iter + 1, number)

    def before_val(self, runner: Runner) -> None:
        # Ranks must poll equally often, though some have fewer batches or run one in parts.
        self._val_polls = set(range(min(dist.all_gather_object(len(runner.val_dataloader)))))

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if batch_idx not in self._val_polls:
            return
        self._val_polls.remove(batch_idx)
        if number := self._agreed_signal(batch_idx):
            for ema in hooks_of(runner, EMAHook):  # Takes the averaged weights out again.
                ema.after_val_epoch(runner)
            self._stop(runner, runner.iter, number)

    def _agreed_signal(self, count: int) -> int:
        if not self._active:
            return 0
        if dist.get_world_size() == 1:
            return self._signal
        if dist.get_backend() == 'gloo':
            return _highest(self._signal)()
        if count % _NCCL_INTERVAL:
            return 0
        answer, self._answer = self._answer, _highest(self._signal)
        return answer()

    def _stop(self, runner: Runner, step: int, number: int) -> None:
        path = checkpoint_hooks(runner)[0].save(runner, runner.epoch, step)
        runner.logger.info(
            f'Stopped by {signal.Signals(number).name} after step {step}, and saved {path}. '
            'Add --resume to carry on.'
        )
        dist.barrier()  # A launcher ends all ranks when one exits, so wait for the save.
        self.release()
        raise Interrupted(128 + number)


def _highest(mine: int) -> Callable[[], int]:
    """Start to find the highest of all ranks' numbers. Only calling the result waits for it."""
    number = torch.full((), int(mine), device=dist.get_comm_device())
    dist.all_reduce(number, 'max')
    if not number.is_cuda:
        return lambda: int(number)
    on_host, copied = number.to('cpu', non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> int:
        copied.synchronize()
        return int(on_host)

    return read


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Have a loader's worker outlive a signal sent to the whole job.

    Its death would raise in the training process at any point, even inside the optimiser's step.
    It must still obey its parent, which ends workers with SIGTERM.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, 'sigwaitinfo'):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_obey_parent, daemon=True).start()
    if then is not None:
        then(worker)


def _obey_parent() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
