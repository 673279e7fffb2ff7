"""Real processes for the tests, forked from a server that has already imported torch."""

import gc
import json
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from codistill.checkpoint.search import candidates
from codistill.checkpoint.snapshot import Snapshot
from codistill.cli import main
from codistill.options.fields import values

CONTEXT = multiprocessing.get_context("forkserver")
# A rank that had to import transformers would spend five times as long on that as on its job.
PRELOAD = ["codistill.cli.train", "codistill.job.launch", "torch._dynamo"]
PRELOAD += ["pytest", "hypothesis", "transformers.modeling_utils"]
CONTEXT.set_forkserver_preload(PRELOAD)
PATIENCE = 90
ROOT = Path(__file__).parents[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _enter(env, log, function, arguments):
    gc.freeze()  # Walking the fork server's objects would copy all of its memory.
    os.setsid()
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    torch.set_num_threads(1)
    function(*arguments)


class Ranks:
    """Runs `function(rank, *arguments)` in each of `count` processes, as a launcher would."""

    def __init__(self, count, function, *arguments, env=None):
        self.scratch = tempfile.TemporaryDirectory()
        self.logs = [Path(self.scratch.name, f"{rank}.log") for rank in range(count)]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank, log in enumerate(self.logs):
            log.touch()
            own = env(rank) if env else meeting | {"RANK": str(rank), "WORLD_SIZE": str(count)}
            # The fork server may have started before the `s3` fixture set these.
            own = {k: v for k, v in os.environ.items() if k.startswith("AWS_")} | own
            process = CONTEXT.Process(target=_enter, args=(own, log, function, (rank, *arguments)))
            process.start()
            self.processes.append(process)

    @property
    def outputs(self):
        return [log.read_text() for log in self.logs]

    @property
    def output(self):
        return "\n".join(self.outputs)

    def wait(self, ranks=None, patience=PATIENCE):
        """The exit codes of `ranks`, or of all. Whatever is left is then killed."""
        chosen = [self.processes[rank] for rank in ranks] if ranks else self.processes
        deadline = time.monotonic() + patience
        for process in chosen:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in chosen]
        for rank in range(len(self.processes)):
            self.signal(rank, signal.SIGKILL)
        assert None not in codes, f"the job hung:\n{self.output}"
        return codes

    def signal(self, rank, number):
        """Signal a rank and its loader workers, as a scheduler does."""
        with suppress(ProcessLookupError):
            os.killpg(self.processes[rank].pid, number)

    def is_killed(self):
        """Once a rank has killed itself, kill the rest, as the end of an allocation would."""
        until(lambda: any(process.exitcode is not None for process in self.processes))
        died = [
            n for n, process in enumerate(self.processes) if process.exitcode == -signal.SIGKILL
        ]
        assert died, self.output
        self.wait(died)
        for process in self.processes:
            process.join()

    def succeeds(self, patience=PATIENCE):
        assert set(self.wait(patience=patience)) == {0}, self.output
        return self

    def is_stopped(self):
        """The job was told to stop, and saved before its end."""
        assert set(self.wait()) == {143}, self.output
        return self

    def is_refused(self, *phrases, ranks=None):
        """Every rank must end with the message, and none with a traceback."""
        assert set(self.wait(ranks)) == {2}, self.output
        for rank in ranks or range(len(self.logs)):
            for phrase in phrases:
                assert phrase in self.outputs[rank], self.output
            assert "Traceback" not in self.outputs[rank], self.output
        return self


def _call(rank, function, arguments, folder):
    dist.init_process_group("gloo")
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(rank, *arguments)))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function, *arguments):
    """What `function(rank, *arguments)` returns on each rank of a Gloo world."""
    with tempfile.TemporaryDirectory() as folder:
        Ranks(count, _call, function, arguments, folder).succeeds()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def flags(**options):
    words = []
    for name, value in options.items():
        if value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}={value}"]
    return words


def flat(config):
    """A config's values as attributes, under their flags' names."""
    return SimpleNamespace(**values(config))


def _train(rank, argv, hook):
    extra = hook(rank) if hook else None
    main(["train", *argv, *(extra or [])])


def start_training(ranks, hook=None, env=None, **options):
    """`hook(rank)` runs first in each process: it can inject a fault, or return more flags."""
    return Ranks(ranks, _train, flags(**options), hook, env=env)


def snapshot(run, step=None):
    return Snapshot.open(candidates(Path(run), step)[0])


def weights(run, team=0, step=None):
    return snapshot(run, step).read(team, "model")


def rows(run, team=0, key="loss"):
    lines = Path(run, f"metrics.{team}.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_run(run, expected):
    """Bit-identical weights, optimizer state and peers, and the same rows apart from timings."""
    ours, theirs = snapshot(run), snapshot(expected)
    assert ours.position == theirs.position
    for team in range(theirs.num_teams):
        assert_identical(ours.read(team, "model"), theirs.read(team, "model"))
        states = [each.read(team, "state") for each in (ours, theirs)]
        assert_identical(*map(untimed, states))
        tables = [list(map(untimed, rows(each, team, "step"))) for each in (run, expected)]
        assert tables[0] == tables[1]


def untimed(values):
    return {k: v for k, v in values.items() if not re.search("second|elapsed|mfu", k)}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def torchrun(*arguments):
    return [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
