"""How ranks find each other, take their devices, and start the default process group."""

import json
import os
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import torch
import torch.distributed as dist
from torch.distributed import DistError, PrefixStore, Store, TCPStore

from codistill.errors import InputError
from codistill.files import read_json, write_json
from codistill.teams import accelerator, backend
from codistill.training.job.environment import Launched, launched

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Member:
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


def join(folder: Path, timeout: timedelta) -> Member:
    """Meet the job's other ranks. A process that no launcher started is a job of one."""
    me = launched() or Launched(0, 1, socket.gethostname(), "")
    address = folder / f".address-{quote(me.job, safe='')}"
    try:
        store = _connect(me, address, timeout)
        job_id = _agree_on_id(store, me, timeout)
        store = PrefixStore(job_id, store)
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
            address.unlink()

    nodes, devices = zip(*map(json.loads, members), strict=True)
    # A launcher may deal ranks out to nodes in turn. Number them node by node, for the teams.
    order = sorted(range(me.world_size), key=lambda rank: nodes.index(nodes[rank]))
    rank = order.index(me.rank)
    device, crowded = _take_device(me.rank, nodes, devices)
    dist.init_process_group(
        "gloo" if crowded else backend(),
        store=PrefixStore("groups", store),
        rank=rank,
        world_size=me.world_size,
        timeout=timeout,
    )
    return Member(rank, [nodes[old] for old in order], job_id, store, device, crowded)


def _connect(me: Launched, address: Path, timeout: timedelta) -> Store:
    if me.world_size == 1:
        return dist.HashStore()
    if "MASTER_ADDR" in os.environ:
        os.environ.setdefault("MASTER_PORT", "29500")
        return next(dist.rendezvous("env://", me.rank, me.world_size, timeout=timeout))[0]
    # mpiexec and srun name no meeting point, so rank 0 leaves one in the output folder.
    if me.rank == 0:
        host = socket.gethostname()
        store = TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
        address.parent.mkdir(parents=True, exist_ok=True)
        write_json(address, {"host": host, "port": store.port})
        return store
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        with suppress(InputError, OSError):  # Not written yet, or left by a job that died.
            found = read_json(address)
            socket.create_connection((found["host"], found["port"]), timeout=5).close()
            return TCPStore(found["host"], found["port"], timeout=timeout)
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
    return [str(getattr(properties(index), "uuid", index)) for index in range(count)]


def _take_device(
    rank: int, nodes: Sequence[str], devices: Sequence[list[str]]
) -> tuple[torch.device, bool]:
    """This rank's device, and whether any two ranks have the same one, which NCCL refuses."""
    if not any(devices):
        return torch.device("cpu"), False
    if not all(devices):
        raise InputError(f"rank {devices.index([])} sees no GPU, but other ranks do")
    indices = [nodes[:n].count(nodes[n]) % len(devices[n]) for n in range(len(nodes))]
    taken = {(nodes[n], devices[n][index]) for n, index in enumerate(indices)}
    torch.accelerator.set_device_index(indices[rank])
    return torch.device(accelerator().type, indices[rank]), len(taken) < len(nodes)
