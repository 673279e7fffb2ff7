"""Hooks that make a rank fail at a chosen moment. Bind all but `rank` with `partial`."""

import errno
import multiprocessing
import os
import signal
import time

import torch

from codistill.checkpoint import writer
from codistill.checkpoint.snapshot import Snapshot
from codistill.distributed.teams import accelerator
from codistill.training.loop import Trainer
from codistill.training.step import TrainModule


def die():
    os.killpg(0, signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(1000)


def kill_workers():
    for worker in multiprocessing.active_children():
        worker.kill()


def exhaust_memory():
    torch.empty(1 << 50, device=accelerator())


def before_step(step, victim, action, rank):
    """Run `action` as `step` begins, once the snapshots before it are on the disk."""

    def patched(self, rate, inner=Trainer._step):
        if self.state.step + 1 == step:
            for own in filter(None, (member.writer for member in self.members)):
                own.wait()
            if rank == victim:
                action()
        inner(self, rate)

    Trainer._step = patched


def slow_steps(seconds, rank):
    def patched(self, rate, inner=Trainer._step):
        time.sleep(seconds[rank])
        inner(self, rate)

    Trainer._step = patched


def in_save(step, victim, action, rank):
    """Run `action` when half of a part of `step`'s snapshot has been written."""

    def patched(tensors, path, inner=writer.save_file):
        inner(tensors, path)
        if rank == victim and path.parent.name.endswith(f"0{step}") and "state" in path.name:
            os.truncate(path, 100)
            action()

    writer.save_file = patched


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def slow_disk(rank):
    def patched(tensors, path, inner=writer.save_file):
        time.sleep(0.05 + 0.1 * bool(rank))
        inner(tensors, path)

    writer.save_file = patched


def die_before_commit(step, rank):
    def patched(self, inner=Snapshot.commit):
        if self.position.step == step:
            die()
        inner(self)

    Snapshot.commit = patched


def poison(steps, victim, rank):
    """Make the victim's outputs, and so its loss, NaN in these steps."""

    def patched(self, *arguments, inner=TrainModule.step):
        hook = self.model.mlm.norm.register_forward_hook(
            lambda _, __, output: output * (float("nan") if now else 1)
        )
        now = rank == victim and self.codistiller._steps + 1 in steps
        try:
            return inner(self, *arguments)
        finally:
            hook.remove()

    TrainModule.step = patched


def own_flags(by_rank, rank):
    return by_rank.get(rank)
