"""Places in an object store, or in anything else that fsspec can reach."""

import re
from dataclasses import dataclass
from pathlib import Path

from codistill.errors import InputError

_SCHEME = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+:/")
# A password, a token in place of a user's name, or the query of a signed link.
_CREDENTIALS = re.compile(r":/+[^/]*:.*@|\b(https?|s3a?|gc?s):/+[^/]*@|\?.*=")


def is_url(path: object) -> bool:
    return bool(_SCHEME.match(str(path)))


@dataclass(frozen=True, order=True)
class URL:
    """It is not a string, because `Path` would quietly turn that into a local folder `s3:`."""

    text: str

    def __post_init__(self) -> None:
        if _CREDENTIALS.search(self.text):
            raise InputError(
                "must not hold a password, a key or a signature, since logs would keep it; "
                "give credentials in the environment, or in the store's own config file"
            )
        if not re.search("://.", self.text):
            raise InputError(f"must be a whole URL such as s3://bucket/folder, not {self.text}")

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "URL":
        return URL(f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def parent(self) -> "URL":
        """A bucket is its own parent."""
        above = self.text.rpartition("/")[0]
        return self if above.endswith("/") else URL(above)


Location = URL | Path
"""The type of an option that takes a path or a URL."""


def location(text: str) -> Location:
    if is_url(text):
        return URL(text.rstrip("/"))
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InputError(f"{text} starts with the home of an unknown user") from None
