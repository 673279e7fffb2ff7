"""Places in an object store, or in anything else that fsspec can reach."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codistill.errors import InputError

_SCHEME = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+:/")
# A password, a token in place of a user's name, or the query of a signed link.
_CREDENTIALS = re.compile(r":/+[^/]*:.*@|\b(https?|s3a?|gc?s):/+[^/]*@|\?.*=")
_USER_OR_QUERY = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_OPENED: dict[int, Any] = {}
"""A forked child that let these go would close the connections of its parent."""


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


def open_url(url: Location) -> tuple[Any, str]:
    """The fsspec file system that holds `url`, and its path there. This sends no request.

    Call it wherever a file system is needed, and do not keep the result. fsspec keeps one for each
    process, whereas one that was inherited through a fork no longer works.
    """
    import fsspec

    if isinstance(url, Path):  # fsspec would take a name with :: in it for a chain of URLs.
        return fsspec.filesystem("file"), str(url.absolute())
    scheme = str(url).partition("://")[0].rpartition("::")[2]
    if scheme not in fsspec.available_protocols():
        raise InputError(f"{url} has an unknown scheme; use s3://, gs:// or another of fsspec's")
    try:
        system, path = fsspec.url_to_fs(str(url))
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and scheme in _EXTRAS:
            raise InputError(f"{url} needs the '{_EXTRAS[scheme]}' extra; install it") from None
        raise InputError(f"cannot open {url}: {error}") from None
    system.dircache.use_listings_cache = False  # It would hide what other machines have written.
    return _OPENED.setdefault(id(system), system), path


@contextmanager
def reaching(url: Location) -> Iterator[tuple[Any, str]]:
    """Yield `open_url(url)`, and turn any failure into an `OSError` that names the URL.

    Each store's client has its own kinds of error. Those for a missing file and for refused
    access stay a `FileNotFoundError` and a `PermissionError`.
    """
    try:
        yield open_url(url)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise OSError(errno.ENOENT, "No such file or bucket", str(url)) from error
    except Exception as error:
        if isinstance(url, Path) and isinstance(error, OSError):
            raise OSError(error.errno, error.strerror or str(error), str(url)) from error
        code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        cause = _USER_OR_QUERY.sub("", cause)  # It may quote an endpoint, or a signed request.
        raise OSError(code, cause or type(error).__name__, str(url)) from error
