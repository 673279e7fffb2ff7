"""A job's `--output_dir`: a folder that all ranks share, or a URL and each node's copy of it."""

from contextlib import ExitStack, suppress

from codistill.checkpoint.mirror import GROWING_FILES, LeadingMirror, Mirror, stamps
from codistill.checkpoint.run_folder import go_back, used_metrics, write_record
from codistill.checkpoint.snapshot import RUN_FILES, RUN_RECORD, RunRecord, snapshot_folders
from codistill.checkpoint.stored import StoredRun
from codistill.config import TrainConfig
from codistill.distributed.startup import among_ranks, barrier, gather
from codistill.distributed.watchdog import Watchdog
from codistill.errors import InputError, abridged
from codistill.storage.copies import LISTING, download
from codistill.storage.files import read_json
from codistill.storage.local import await_file, lock, remove_scratch, write_json
from codistill.storage.store import Store, list_files
from codistill.storage.urls import URL

_JOB_FILE = ".job.v1.json"
"""In a working folder: the job that wrote it, and the files that that job only downloaded."""


class Output:
    """Every rank makes one, and calls each of its methods."""

    def __init__(self, config: TrainConfig, watchdog: Watchdog) -> None:
        self.config, self.watchdog, self.context = config, watchdog, watchdog.context
        self.folder = config.checkpoint.output_dir
        self.probe = self.folder / f".job-{self.context.job_id}"
        self.tenders = [0]
        """The ranks that each look after a copy of the folder."""

    def open(self, stack: ExitStack) -> None:
        """Make the folder ready to be read. Rank 0 has locked it."""
        if self.context.rank == 0:
            self.probe.touch()
        barrier()
        blind = [str(rank) for rank, seen in enumerate(gather(await_file(self.probe))) if not seen]
        if self.context.rank == 0:
            remove_scratch(self.probe)
        if blind:
            raise InputError(
                f"rank(s) {abridged(blind)} do not see rank 0's --output_dir {self.folder}; "
                "put it on a file system that every node shares, or give a URL"
            )

    def claim(self, record: RunRecord, step: int) -> None:
        """Make it the folder of this job, which starts at `step`."""
        if self.context.rank == 0:
            go_back(Store(self.folder), step, used_metrics(self.folder))
            write_record(self.folder, record)

    def finish(self) -> None:
        """All ranks have written their last files."""


class MirroredOutput(Output):
    """The job reads and writes a working folder on each node, which one of its ranks tends."""

    def __init__(self, config: TrainConfig, watchdog: Watchdog, url: URL) -> None:
        super().__init__(config, watchdog)
        self.run = StoredRun(url)
        self.downloaded: dict[str, str] = {}
        self.mirror: Mirror | None = None
        self.previous: str | None = None
        """The last job to have started at the URL."""

    @property
    def tends(self) -> bool:
        return self.context.rank in self.tenders

    def open(self, stack: ExitStack) -> None:
        self._choose_tenders(stack)
        self.watchdog.waiting_for(f"{self.run.url} to answer")
        previous = self.previous = among_ranks(lambda _: self._previous_job(), [None])[0]
        left = read_json(self.folder / _JOB_FILE) if (self.folder / _JOB_FILE).exists() else {}
        continues = previous is not None and left.get("job") == previous
        # If the last job ran here, it may have ended before it had uploaded everything.
        if gather(continues)[0] and self.tends:
            assert previous is not None
            if not continues:
                self._clear()
            self.watchdog.waiting_for(f"{self.run.url} to take what the last job left unsent")
            mirror = self._mirror(previous, left["downloaded"] if continues else {})
            mirror.start()
            mirror.finish()
        if self.tends:
            self._clear()
            download(self.run.url, [*RUN_FILES, "trackers/*.json"], into=self.folder)
            self.downloaded = stamps(self.folder)
        barrier()

    def claim(self, record: RunRecord, step: int) -> None:
        job = self.context.job_id
        if self.context.rank == 0:
            (claim := self.run.claim(job)).take()
            go_back(self.run.store, step, used_metrics(self.folder))
            write_record(self.folder, record)
            claim.write({RUN_RECORD: self.folder / RUN_RECORD})
            self.downloaded[RUN_RECORD] = stamps(self.folder)[RUN_RECORD]
        if self.tends:
            for number, snapshot in snapshot_folders(self.folder).items():
                if number > step:
                    remove_scratch(snapshot)
            write_json(self.folder / _JOB_FILE, {"job": job, "downloaded": self.downloaded})
            self.mirror = self._mirror(job, self.downloaded)
            self.mirror.start(on_failure=self.watchdog.stop_here)

    def finish(self) -> None:
        self.watchdog.waiting_for(
            f"{self.run.url} to take the last snapshot, which the same command sends from "
            f"{self.folder}"
        )
        barrier()
        if self.tends:
            if self.mirror:
                self.mirror.finish()
            else:  # Nothing was trained, but a tracker may have caught up.
                self.mirror = Mirror(*self._node(self.previous or "", self.downloaded))
                self.mirror.send()
            self.mirror.free()
            remove_scratch(self.folder / _JOB_FILE)
        barrier()

    def _choose_tenders(self, stack: ExitStack) -> None:
        """Nodes may share a disk, so the first rank to reach each folder takes it."""
        if len(paths := set(gather(str(self.folder)))) > 1:
            raise InputError(
                f"the nodes would keep their copies of {self.run.url} at different paths, "
                f"{abridged(sorted(paths))}; give a --cache_dir that all of them can write"
            )
        first = tends = self.context.rank == 0
        if first:
            self.probe.mkdir()
        barrier()
        with suppress(FileExistsError):
            self.probe.mkdir(parents=True)
            tends = True
        self.tenders = [rank for rank, each in enumerate(gather(tends)) if each]
        if tends:
            remove_scratch(self.probe)
        if tends and not first:
            taken = f"another job is running in {self.run.url}; stop it, or use a new --output_dir"
            stack.enter_context(lock(self.folder / ".lock", taken))

    def _previous_job(self) -> str | None:
        if "" in list_files(self.run.url, deep=False):
            raise InputError(f"--output_dir {self.run.url} is a file; name a folder")
        return self.run.job()

    def _node(self, job: str, sent: dict[str, str]) -> tuple:
        return self.run, self.folder, job, sent, self.watchdog.new_store(), self.context.rank

    def _mirror(self, job: str, sent: dict[str, str]) -> Mirror:
        if self.context.rank:
            return Mirror(*self._node(job, sent))
        keep = self.config.checkpoint.keep
        return LeadingMirror(*self._node(job, sent), followers=self.tenders[1:], keep=keep)

    def _clear(self) -> None:
        """Remove whatever the store is the home of."""
        for pattern in (_JOB_FILE, LISTING, "snapshots", *GROWING_FILES):
            for path in self.folder.glob(pattern):
                remove_scratch(path)


def build_output(config: TrainConfig, watchdog: Watchdog) -> Output:
    url = config.checkpoint.url
    return MirroredOutput(config, watchdog, url) if url else Output(config, watchdog)
