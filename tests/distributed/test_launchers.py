"""Ranks started by torchrun on several nodes, by mpiexec and by srun."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import ROOT, assert_same_run, flags, free_port, rows, snapshot, torchrun, until

from codistill.cli.train import parse_train_config
from codistill.distributed import rendezvous
from codistill.distributed.environment import launched
from codistill.distributed.rendezvous import DistContext
from codistill.job import launch

SWAP = {"online_distillation": "original", "burnin_steps": 2, "distillation_steps": 3}
LAUNCHERS = {
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpich": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}


def environment(launcher, size, rank):
    return dict(zip(LAUNCHERS[launcher], (str(rank), str(size)), strict=True))


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.first_case
def test_ranks_find_each_other_past_a_dead_jobs_address(train, run, launcher):
    run.mkdir()
    (run / ".address-").write_text(f'{{"host": "127.0.0.1", "port": {free_port()}}}')
    job = train(4, env=partial(environment, launcher, 4), **SWAP).succeeds()
    assert "2 × 2 rank(s)" in job.output and snapshot(run).finished
    assert not list(run.glob(".address*"))


def test_a_slurm_batch_script_is_not_a_rank(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert launched() is None


def test_srun_with_pmi2_is_not_mpich(monkeypatch):
    variables = environment("mpich", 16, 11) | environment("srun", 16, 11)
    for name, value in (variables | {"SLURM_LOCALID": "3", "SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert (launched().rank, launched().local_rank, launched().job) == (11, 3, "7")
    monkeypatch.setenv("MPI_LOCALRANKID", "1")  # MPICH's mpiexec starts its helpers with srun.
    assert (launched().local_rank, launched().job) == (1, "")


def test_mpiexec_in_a_batch_job_ignores_slurms_steps(train):
    def env(rank):
        steps = {"SLURM_JOB_ID": "7"} | ({"SLURM_STEP_ID": "0"} if rank else {})
        return environment("openmpi", 2, rank) | steps

    assert "2 × 1 rank(s)" in train(2, env=env, **SWAP).succeeds().output


def test_a_rank_says_what_it_waits_for(train, run):
    job = train(1, env=lambda _: environment("openmpi", 2, 1), hook=impatient, timeout=1000)
    until(lambda: f"rank 1 is waiting for all 2 ranks, at {run}/.address-" in job.output)
    job.signal(0, signal.SIGKILL)


def impatient(rank):
    rendezvous._QUIET_SECONDS = 0.1


def test_idle_gpus_are_pointed_out(base_options, run, monkeypatch, caplog):
    monkeypatch.setattr(launch, "accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    monkeypatch.setattr(launch, "run_rank", id)
    launch.launch(parse_train_config(argv := flags(**base_options, output_dir=run)), argv)
    assert "using 1 of this machine's 8 GPUs; pass --num_ranks 8" in caplog.text


def test_teams_follow_nodes_when_ranks_are_dealt_out_in_turn(train):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def env(rank):
        return meeting | environment("openmpi", 4, rank) | {"GROUP_RANK": str(rank % 2)}

    outputs = train(4, env=env, **SWAP).succeeds().outputs
    assert ["team 1  step" in output for output in outputs] == [False, True, False, False]


def test_a_team_that_ends_inside_a_node_is_noted():
    def notes(nodes, team_size):
        return DistContext(0, list(nodes), "", None, None, False).notes(team_size)

    assert notes("aabbcc", 3) and not notes("aabbccdd", 4) and not notes("aaaa", 2)


@pytest.mark.parametrize(
    ("visible", "indices", "shared"),
    [
        (["ab", "ab", "xy", "xy"], [0, 1, 0, 1], False),
        (["a", "b", "x", "y"], [0, 0, 0, 0], False),  # A scheduler shows each rank its own.
        (["a", "a", "xy", "xy"], [0, 0, 0, 1], True),
        (["abcd"] * 4, [0, 1, 2, 3], False),  # Whether one torchrun agent started them, or two.
    ],
)
def test_each_rank_takes_a_gpu_of_its_node(monkeypatch, visible, indices, shared):
    monkeypatch.setattr(rendezvous, "accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "set_device_index", id)
    taken = [rendezvous._take_device(rank, visible) for rank in range(4)]
    assert taken == [(torch.device("cuda", index), shared) for index in indices]


def own_directory(folder, rank):
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))


@pytest.mark.slow
def test_an_output_folder_that_is_not_shared_is_refused(train, tmp_path):
    job = train(2, hook=partial(own_directory, tmp_path), output_dir="run", **SWAP)
    job.is_refused("rank(s) 1 do not see", "file system that every node shares")


def children(process):
    return list(
        map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_two_torchrun_agents_restart_a_killed_rank_and_stop_on_a_signal(
    train, base_options, run, tmp_path
):
    options = SWAP | {"max_steps": 10_000, "num_steps_per_checkpoint": 5, "num_workers": 1}
    nodes = "--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--master-addr=127.0.0.1"
    port, argv = free_port(), flags(**base_options | options, output_dir=run)
    agents = [
        subprocess.Popen(
            torchrun(
                *nodes,
                f"--master-port={port}",
                f"--node-rank={node}",
                ROOT / "run_pretraining.py",
                *argv,
            ),
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        for node in (0, 1)
    ]
    try:
        until(lambda: list(run.glob("snapshots/*/snapshot.json")))
        (victim,) = children(agents[1])
        os.kill(victim, signal.SIGKILL)
        reached = len(rows(run, 1))
        until(lambda: len(rows(run, 1)) > reached + 10)
        agents[1].send_signal(signal.SIGTERM)
        until(lambda: agents[1].poll() is not None)
    finally:
        for agent in agents:
            for rank in children(agent) if agent.poll() is None else []:
                os.kill(rank, signal.SIGKILL)
            agent.kill()  # Agent 0 would start its ranks again, and wait for agent 1.
            agent.wait()
    step = snapshot(run).position.step
    train(2, output_dir=tmp_path / "whole", steps_this_run=step, **options).succeeds()
    assert_same_run(run, tmp_path / "whole")


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
@pytest.mark.slow
def test_gloo_takes_the_interface_that_reaches_the_store(base_options, run):
    """In two network namespaces, where the host's name leads to loopback or nowhere."""
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    link = sys.executable, ROOT / "benchmarks" / "link.py", "0"
    argv = flags(**base_options | SWAP, output_dir=run, timeout=60)
    subprocess.run([*link, sys.executable, "-m", "codistill", "train", *argv], check=True)
    assert rows(run, 1)[-1]["distillation_loss"] > 0
