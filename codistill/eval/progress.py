"""Progress on standard error, which leaves standard output to the results."""

import sys
from dataclasses import dataclass

from tqdm import tqdm


@dataclass(frozen=True)
class Progress:
    """A terminal gets a bar. Lines are written too, anywhere, if this is `verbose`."""

    title: str
    verbose: bool = True

    def bar(self, about: str, total: int) -> tqdm:
        self.note(about)
        return tqdm(desc=self.title, total=total, leave=False, dynamic_ncols=True, disable=None)

    def note(self, line: str) -> None:
        if self.verbose:
            tqdm.write(line, sys.stderr)
