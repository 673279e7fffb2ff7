"""Which job may write under a URL, where there are no locks.

A job uploads each file under a name of its own, checks that it still has the claim, and only then
renames the file. A job that takes the claim over removes the other's uploads. So however late a
request of the first job arrives, it lands on an unused name or finds nothing to rename. This needs
no conditional writes.
"""

import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codistill.errors import InputError
from codistill.storage.store import Store

FORMAT_VERSION = 1
UPLOAD = ".codistill-upload."
"""The start of a file's name until it is renamed."""


@dataclass(frozen=True)
class Claim:
    store: Store
    name: str
    """Of the file that names the last job to have started, which alone may write."""
    job: str
    temporary: bool = False
    """Whether a job removes that file as it ends. If it is gone, another job has then been here."""

    def record(self, **more: Any) -> bytes:
        return json.dumps({"format": FORMAT_VERSION, "job": self.job, **more}).encode()

    def take(self, **more: Any) -> None:
        self.store.write(self.name, self.record(**more))
        self.store.remove(*uploads(self.store))

    def check(self) -> None:
        record = self.store.read_json(self.name)
        taken = self.temporary if record is None else record.get("job") != self.job
        if taken:
            raise InputError(
                f"another job has started in {self.store.root}, so this one stops; give each job "
                "its own --output_dir"
            )

    def write(self, files: Mapping[str, bytes | Path]) -> None:
        """The files appear in their order, unless another job has taken the claim."""
        sent: dict[str, str] = {}
        try:
            for name, content in files.items():
                sent[name] = f"{UPLOAD}{self.job}.{uuid.uuid5(uuid.NAMESPACE_URL, name).hex}"
                self.store.write(sent[name], content)
            if sent:
                self.check()
            for name, upload in sent.items():
                self.store.rename(upload, name)
        except (OSError, InputError):
            with suppress(OSError):
                self.store.remove(*sent.values())
                self.check()
            raise


def uploads(store: Store) -> dict[str, str]:
    """The files that are yet to be renamed, and their versions."""
    return {name: version for name, version in store.list().items() if name.startswith(UPLOAD)}
