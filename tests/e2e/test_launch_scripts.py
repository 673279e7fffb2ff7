"""The scripts in launch/ under real launchers and signals, through the command line alone.

The Slurm tests submit jobs, so they run only if CODISTILL_TEST_SLURM names a partition to use.
Preemption also needs CODISTILL_TEST_PREEMPTOR: a partition on the same node that preempts it.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from conftest import documents, prepare, write_documents
from harness import flags

ROOT = Path(__file__).parents[2]
PARTITION = os.environ.get("CODISTILL_TEST_SLURM")
PREEMPTOR = os.environ.get("CODISTILL_TEST_PREEMPTOR")
ENVIRONMENT = {
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "SBATCH_PARTITION": PARTITION or "",
    "SLURM_PARTITION": PARTITION or "",
}
TORCHRUN = "torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
MPIEXEC = "mpiexec -n 2 python"

needs_mpi = pytest.mark.skipif(not shutil.which("mpiexec"), reason="no mpiexec")
needs_slurm = pytest.mark.skipif(
    not (PARTITION and shutil.which("sbatch")), reason="no Slurm partition in CODISTILL_TEST_SLURM"
)

# A rank that starts at once, and takes longer to save than Open MPI allows after SIGTERM.
SLOW_SAVER = """
import os, signal, sys, time
from pathlib import Path

output = Path(sys.argv[sys.argv.index("--output_dir") + 1])
output.mkdir(exist_ok=True)
stops = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, stops)
(output / f"started.{os.getpid()}").touch()
signal.sigwait(stops)
(output / f"saving.{os.getpid()}").touch()
time.sleep(3)
snapshot = output / "snapshots" / str(os.getpid())
snapshot.mkdir(parents=True)
(snapshot / "snapshot.json").touch()
"""


def until(condition, patience=180):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


def count(run, pattern):
    return len(list(run.glob(pattern)))


def saved(run):
    return sorted(run.glob("snapshots/*/snapshot.json"))


def steps(run):
    metrics = run / "metrics.1.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [row["step"] for row in map(json.loads, lines) if "loss" in row]


def assert_saved_last_step(run):
    assert json.loads(saved(run)[-1].read_text())["position"]["step"] == steps(run)[-1]


def call(*command):
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def training(assets, run):
    """The arguments of a two-team job that would go on for hours, and saves only when told to."""
    return [
        assets,
        run,
        f"--config_file={assets / 'classic.json'}",
        "--online_distillation=original",
        "--burnin_steps=2",
        "--max_steps=1000000",
        "--num_steps_per_checkpoint=1000000",
        "--train_batch_size=12",
        "--log_freq=1",
        "--num_workers=1",
    ]


@pytest.fixture
def slow_saver(tmp_path, monkeypatch):
    """Make `python` the slow saver."""
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(f"#!{sys.executable}{SLOW_SAVER}")
    python.chmod(0o755)
    monkeypatch.setenv("PATH", str(python.parent), prepend=os.pathsep)


def as_from_a_terminal():
    """Under nohup or in the background, pytest would pass on signals that no shell can trap."""
    os.setsid()
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def pretrain():
    jobs = []

    def start(launcher, *arguments):
        command = [ROOT / "launch" / "pretrain.sh", *arguments]
        env = os.environ | {"LAUNCHER": launcher}
        jobs.append(subprocess.Popen(command, env=env, preexec_fn=as_from_a_terminal))
        return jobs[-1]

    yield start
    for job in jobs:
        if job.poll() is None:
            shell = psutil.Process(job.pid)
            for process in [shell, *shell.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()


@pytest.mark.parametrize(
    "launcher",
    [
        "",
        TORCHRUN,
        f"{TORCHRUN} --signals-to-handle=SIGTERM",
        pytest.param(MPIEXEC, marks=needs_mpi),
        pytest.param("srun --ntasks=2 python", marks=needs_slurm),
    ],
    ids=["default", "torchrun", "torchrun-without-usr1", "mpiexec", "srun"],
)
@pytest.mark.slow
def test_sigterm_saves_under_every_launcher(pretrain, training, run, launcher):
    job = pretrain(launcher, *training)
    until(lambda: steps(run) or job.poll() is not None)
    for _ in range(4):  # torchrun would abandon its ranks if it heard all of these.
        job.terminate()
        time.sleep(0.02)
    assert job.wait(60) == 143
    assert_saved_last_step(run)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        pytest.param("", 1, id="default"),
        pytest.param(MPIEXEC, 2, id="mpiexec", marks=needs_mpi),
        pytest.param("srun --ntasks=2 python", 2, id="srun", marks=needs_slurm),
    ],
)
@pytest.mark.first_case
def test_a_signal_to_the_group_leaves_time_to_save(
    pretrain, slow_saver, run, launcher, ranks, name
):
    job = pretrain(launcher, "data", run)
    until(lambda: count(run, "started.*") == ranks)
    os.killpg(job.pid, signal.Signals[name])
    until(lambda: count(run, "saving.*") == ranks, patience=30)
    os.killpg(job.pid, signal.Signals[name])  # An impatient user.
    assert job.wait(60) == 143
    assert len(saved(run)) == count(run, "started.*") == ranks


@pytest.mark.slow
def test_a_signal_before_the_ranks_have_handlers_ends_the_job(pretrain, training, run):
    job = pretrain("", *training)
    shell = psutil.Process(job.pid)
    until(lambda: any(child.children() for child in shell.children()))
    processes = shell.children(recursive=True)
    job.terminate()
    assert job.wait(60) == 143
    assert not psutil.wait_procs(processes, timeout=30)[1] and not steps(run)


@pytest.mark.slow
def test_a_signal_that_the_launcher_drops_is_sent_again(pretrain, tmp_path):
    launcher = tmp_path / "srun"
    launcher.write_text(
        f"trap 'trap exit USR1' USR1; touch {tmp_path / 'started'}; while :; do sleep 0.1; done"
    )
    job = pretrain(f"bash {launcher}", "data", "run")
    until((tmp_path / "started").exists)
    job.terminate()
    assert job.wait(60) == 143


def test_a_signal_between_the_phases_is_not_lost(pretrain, run, tmp_path, monkeypatch):
    # Bash's DEBUG trap sends the signal just before the line that starts phase 2.
    hook = tmp_path / "hook.sh"
    hook.write_text("trap '[[ $BASH_COMMAND != *--phase2* ]] || kill -TERM $$' DEBUG")
    monkeypatch.setenv("BASH_ENV", str(hook))
    launcher = tmp_path / "launcher.sh"
    launcher.write_text(f'echo "$*" >>{tmp_path / "calls"}')
    assert pretrain(f"sh {launcher}", "data", run).wait(60) == 143
    assert "phase1" in (calls := (tmp_path / "calls").read_text()) and "phase2" not in calls


def test_a_failed_phase_ends_the_job_with_its_status(pretrain, run, tmp_path):
    launcher = tmp_path / "launcher.sh"
    launcher.write_text(f'echo "$*" >>{tmp_path / "calls"}; exit 7')
    assert pretrain(f"sh {launcher}", "data", run).wait(60) == 7
    assert len((tmp_path / "calls").read_text().splitlines()) == 1


def test_a_command_runs_once_as_it_is_given(pretrain, tmp_path):
    launcher = tmp_path / "launcher.sh"
    launcher.write_text(f'echo "$*" >>{tmp_path / "calls"}')
    assert pretrain(f"sh {launcher}", "cache-teacher", "model", "--seed=1").wait(60) == 0
    assert (tmp_path / "calls").read_text() == "-m codistill cache-teacher model --seed=1\n"


class SlurmJob:
    def __init__(self, log, *arguments, flags=()):
        self.log = log
        flags = "--parsable", "--ntasks=2", f"--output={log}", *flags
        self.id = call("sbatch", *flags, "launch/slurm.sh", *arguments).split(";")[0]

    def __getitem__(self, field):
        words = call("scontrol", "--oneliner", "show", "job", self.id).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{field}="))

    def warn(self):
        """Send what Slurm sends before the time limit."""
        call("scancel", "--batch", "--signal=USR1", self.id)

    def outcome(self):
        until(lambda: self["JobState"] not in ("RUNNING", "COMPLETING"))
        return self["JobState"], int(self["Restarts"])


@pytest.fixture
def sbatch(tmp_path):
    jobs = []

    def submit(*arguments, flags=()):
        jobs.append(SlurmJob(tmp_path / "slurm.out", *arguments, flags=flags))
        return jobs[-1]

    yield submit
    for job in jobs:
        subprocess.run(["scancel", "--quiet", job.id])
        print(job.log.read_text())


@needs_slurm
def test_slurm_saves_at_the_time_limit_resumes_and_saves_on_scancel(sbatch, training, run):
    job = sbatch(*training, flags=["--time=4"])
    until(lambda: steps(run))
    assert job.outcome() == ("PENDING", 1)
    assert_saved_last_step(run)
    reached = steps(run)[-1]

    time.sleep(2)  # Slurm refuses to start a job in the second in which it was requeued.
    call("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    until(lambda: steps(run)[-1:] > [reached])
    call("scancel", job.id)
    assert job.outcome() == ("CANCELLED", 1)
    assert_saved_last_step(run)
    assert steps(run) == list(range(1, steps(run)[-1] + 1))


@needs_slurm
def test_an_array_prepares_the_shards_for_one_phase(sbatch, assets, tmp_path, run):
    text = write_documents(tmp_path / "text.txt", documents(9000))
    how = {"tokenizer": assets / "phase1", "shard_format": "tokens", "max_seq_length": 24}
    array = ["--array=1-3", "--ntasks=1", "--cpus-per-task=1"]
    job = sbatch("prepare", text, *flags(output_dir=tmp_path / "shards", **how), flags=array)
    until(lambda: not call("squeue", "--noheader", f"--jobs={job.id}"))
    alone = prepare(text, output_dir=tmp_path / "alone", num_workers=1, **how)
    made = [{p.name: p.read_bytes() for p in f.iterdir()} for f in (tmp_path / "shards", alone)]
    assert made[0] == made[1] and count(alone, "*training*") > 1
    options = {"input_file": tmp_path / "shards", "config_file": assets / "classic.json"}
    job = sbatch("train", *flags(output_dir=run, max_steps=2, num_workers=0, **options))
    until(lambda: job["JobState"] != "PENDING")
    assert job.outcome() == ("COMPLETED", 0) and len(saved(run)) == 1


@needs_slurm
def test_a_command_that_saves_at_the_time_limit_is_requeued(sbatch, slow_saver, run):
    job = sbatch("train", "--seed=1", "--output_dir", run)
    until(lambda: count(run, "started.*") == 2)
    job.warn()
    assert job.outcome() == ("PENDING", 1)


@needs_slurm
@pytest.mark.parametrize("warned", [False, True])
def test_a_cancelled_job_saves_and_is_not_requeued(sbatch, slow_saver, run, warned):
    job = sbatch("data", run)
    until(lambda: count(run, "started.*") == 2)
    if warned:
        job.warn()
        until(lambda: count(run, "saving.*"))
    call("scancel", job.id)
    assert job.outcome() == ("CANCELLED", 0)
    assert len(saved(run)) == 2


@needs_slurm
@pytest.mark.skipif(not PREEMPTOR, reason="no partition in CODISTILL_TEST_PREEMPTOR")
def test_a_preempted_job_saves_and_is_requeued(sbatch, training, run):
    job = sbatch(*training)
    until(lambda: steps(run))
    call("srun", f"--partition={PREEMPTOR}", f"--nodelist={job['NodeList']}", "--exclusive", "true")
    assert job.outcome() == ("PENDING", 1)
    assert_saved_last_step(run)


@needs_slurm
def test_a_job_that_is_out_of_time_while_it_starts_is_not_requeued(sbatch, training):
    job = sbatch(*training)
    until(lambda: f"{job.id}.0" in call("squeue", "--steps", f"--jobs={job.id}"))
    job.warn()
    assert job.outcome() == ("FAILED", 0)
    assert "longer --time" in job.log.read_text()


@needs_slurm
@pytest.mark.parametrize(("flags", "cpus"), [([], 4), (["--cpus-per-task=2"], 2)])
def test_each_slurm_task_gets_its_cpus(sbatch, slow_saver, run, flags, cpus):
    job = sbatch("data", run, flags=flags)
    until(lambda: count(run, "started.*") == 2)
    assert f"cpu={2 * cpus}," in call("scontrol", "show", "step", f"{job.id}.0")


def test_the_quickstart_passes_a_stop_signal_on_while_it_prepares(tmp_path):
    (programs := tmp_path / "bin").mkdir()
    (programs / "activate").write_text(f"PATH={programs}:$PATH\npip() {{ :; }}\n")
    waits = 'trap "touch $OUT/stopped; exit" TERM; touch $OUT/started; sleep 60 & wait'
    (programs / "codistill").write_text(f"#!/bin/sh\n{waits}\n")
    (programs / "codistill").chmod(0o755)
    env = os.environ | {"VENV": str(tmp_path), "OUT": str(tmp_path)}
    with subprocess.Popen([ROOT / "launch" / "quickstart.sh", "text"], env=env) as job:
        until((tmp_path / "started").exists)
        job.terminate()
    assert job.returncode == 143
    until((tmp_path / "stopped").exists)
