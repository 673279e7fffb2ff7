"""How ranks find each other, take their devices, and start the default process group."""

import json
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import torch
import torch.distributed as dist
from torch.distributed import DistError, PrefixStore, Store, TCPStore

from codistill.distributed.environment import Launched, launched
from codistill.distributed.network import VARIABLE, choose_gloo_interface
from codistill.distributed.teams import accelerator, backend
from codistill.errors import InputError, logger
from codistill.storage.files import read_json
from codistill.storage.local import remove_scratch, write_json

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 10


@dataclass(frozen=True)
class DistContext:
    """This process, as one of a job."""

    rank: int
    nodes: list[str]
    """Each rank's node."""
    job_id: str
    """New for each attempt, as is the store's namespace."""
    store: Store
    device: torch.device
    shares_devices: bool

    @property
    def world_size(self) -> int:
        return len(self.nodes)

    def notes(self, team_size: int) -> list[str]:
        """What about this layout will cost speed."""
        teams = [set(self.nodes[n : n + team_size]) for n in range(0, self.world_size, team_size)]
        notes = []
        if any(len(a) > 1 and a & b for a in teams for b in teams if a is not b):
            notes.append("a team ends in the middle of a node; give each team whole nodes")
        if self.shares_devices:
            notes.append("there are more ranks than GPUs, so they share them and talk over Gloo")
        return notes


def init_distributed(folder: Path, timeout: timedelta) -> DistContext:
    """Meet the job's other ranks. A process that no launcher started is a job of one."""
    me = launched() or Launched(0, 1, 0, socket.gethostname(), "")
    address = folder / f".address-{quote(me.job, safe='')}"
    place = f"MASTER_ADDR {host}" if (host := os.environ.get("MASTER_ADDR")) else address
    awaited = f"all {me.world_size} ranks, at {place}"
    # torch's own timeouts do not end a call to a store that is frozen.
    frozen = f"error: rank {me.rank} got no answer within --timeout while waiting for {awaited}"
    with (
        _after(_QUIET_SECONDS, logger.warning, f"rank {me.rank} is waiting for {awaited}"),
        _after(timeout.total_seconds() + _QUIET_SECONDS, _give_up, frozen),
    ):
        return _join(me, address, timeout)


@contextmanager
def _after(seconds: float, action: Callable[[str], None], message: str) -> Iterator[None]:
    timer = threading.Timer(seconds, action, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _give_up(message: str) -> None:
    logger.warning(message)
    os._exit(2)


def _join(me: Launched, address: Path, timeout: timedelta) -> DistContext:
    try:
        store, host = _connect(me, address, timeout)
        job_id = _agree_on_id(store, me, timeout)
        store = PrefixStore(job_id, store)
        choose_gloo_interface(store, host, me.rank, me.world_size)
        store.set(f"member/{me.rank}", json.dumps([me.node, _device_names()]))
        members = store.multi_get([f"member/{rank}" for rank in range(me.world_size)])
    except (DistError, TimeoutError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"rank {me.rank} could not meet all {me.world_size} ranks ({cause}). Check that every "
            "one started, and either shares --output_dir or has MASTER_ADDR set to rank 0's host"
        ) from error
    finally:
        if me.rank == 0 and address.exists():
            remove_scratch(address)

    nodes, devices = zip(*map(json.loads, members), strict=True)
    # A launcher may deal ranks out to nodes in turn. Number them node by node, for the teams.
    order = sorted(range(me.world_size), key=lambda rank: nodes.index(nodes[rank]))
    rank = order.index(me.rank)
    device, crowded = _take_device(me.rank, devices)
    try:
        dist.init_process_group(
            "gloo" if crowded else backend(),
            store=PrefixStore("groups", store),
            rank=rank,
            world_size=me.world_size,
            timeout=timeout,
        )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"rank {rank} could not connect to the others ({cause}); set {VARIABLE} on each node "
            "to the network interface that joins them"
        ) from error
    return DistContext(rank, [nodes[old] for old in order], job_id, store, device, crowded)


def _connect(me: Launched, address: Path, timeout: timedelta) -> tuple[Store, str]:
    """The job's key-value store, and the name of its host."""
    if me.world_size == 1:
        return dist.HashStore(), "localhost"
    if "MASTER_ADDR" in os.environ:
        os.environ.setdefault("MASTER_PORT", "29500")
        store = next(dist.rendezvous("env://", me.rank, me.world_size, timeout=timeout))[0]
        return store, os.environ["MASTER_ADDR"]
    # mpiexec and srun name no meeting point, so rank 0 leaves one in the output folder.
    if me.rank == 0:
        host = socket.gethostname()
        store = TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
        address.parent.mkdir(parents=True, exist_ok=True)
        write_json(address, {"host": host, "port": store.port})
        return store, host
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        with suppress(InputError, OSError):  # Not written yet, or left by a job that died.
            found = read_json(address)
            socket.create_connection((found["host"], found["port"]), timeout=5).close()
            return TCPStore(found["host"], found["port"], timeout=timeout), found["host"]
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(f"no live address in {address}")


def _agree_on_id(store: Store, me: Launched, timeout: timedelta) -> str:
    """An id for this attempt, under which its keys are its own.

    After a restart the store may still hold the last attempt's keys, and nodes may disagree on
    the count of restarts. So each rank posts a new token, and believes only a reply to that.
    """
    token = secrets.token_hex(8)
    store.set(f"codistill/hello/{me.rank}", token)
    if me.rank == 0:
        deadline = time.monotonic() + timeout.total_seconds()
        greetings = [f"codistill/hello/{rank}" for rank in range(me.world_size)]
        answered: set[bytes] = set()
        while store.add(f"{token}/arrived", 0) < me.world_size - 1:
            if time.monotonic() > deadline:
                raise TimeoutError("not all of them answered")
            for theirs in set(store.multi_get(greetings)) - answered:
                store.set(f"codistill/reply/{theirs.decode()}", token)
                answered.add(theirs)
            time.sleep(_POLL_SECONDS)
        return token
    job_id = store.get(f"codistill/reply/{token}").decode()
    store.add(f"{job_id}/arrived", 1)
    return job_id


def _device_names() -> list[str]:
    """The accelerators that this process sees. A scheduler may show each rank only its own."""
    if accelerator().type == "cpu":
        return []
    properties = torch.get_device_module().get_device_properties
    count = torch.accelerator.device_count()
    host = socket.gethostname()  # Not the node: two torchrun agents may share a host.
    return [f"{host}/{getattr(properties(index), 'uuid', index)}" for index in range(count)]


def _take_device(rank: int, devices: Sequence[list[str]]) -> tuple[torch.device, bool]:
    """This rank's device, and whether any two ranks have the same one, which NCCL refuses."""
    if not any(devices):
        return torch.device("cpu"), False
    if not all(devices):
        raise InputError(f"rank {devices.index([])} sees no GPU, but other ranks do")
    users: Counter[str] = Counter()
    indices = []
    for visible in devices:
        users[name := min(visible, key=users.__getitem__)] += 1
        indices.append(visible.index(name))
    torch.accelerator.set_device_index(indices[rank])
    return torch.device(accelerator().type, indices[rank]), max(users.values()) > 1
