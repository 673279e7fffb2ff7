"""Requests to a disk or a store, through fsspec."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from codistill.errors import InputError
from codistill.storage.urls import Location

Result = TypeVar("Result")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_USER_OR_QUERY = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")
# The last is all that S3 says when a HEAD request has an expired token.
_REFUSED = re.compile("Forbidden|Unauthorized|Unable to locate credentials|Bad Request$")
_OPENED: dict[int, Any] = {}
"""A forked child that let these go would close the connections of its parent."""

logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # It logs each error that it raises.


def open_url(url: Location) -> tuple[Any, str]:
    """The fsspec file system that holds `url`, and its path there. This sends no request.

    Do not keep the result, since a file system that was inherited through a fork no longer works.
    """
    import fsspec

    if isinstance(url, Path):  # fsspec would take a name with :: in it for a chain of URLs.
        return fsspec.filesystem("file"), str(url.absolute())
    scheme = str(url).partition("://")[0].rpartition("::")[2]
    if scheme not in fsspec.available_protocols():
        raise InputError(f"{url} has an unknown scheme; use s3://, gs:// or another of fsspec's")
    options: dict[str, Any] = {}
    if _EXTRAS.get(scheme) == "s3":
        # R2 and Ceph refuse botocore's checksums, and one upload takes all its ten connections.
        checksums = os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        ours = {"request_checksum_calculation": checksums, "max_pool_connections": 64}
        theirs = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options[scheme] = {"config_kwargs": ours | theirs}
    try:
        system, path = fsspec.url_to_fs(str(url), **options)
    except (ImportError, ValueError) as error:
        if isinstance(error, ImportError) and scheme in _EXTRAS:
            raise InputError(f"{url} needs the '{_EXTRAS[scheme]}' extra; install it") from None
        raise InputError(f"cannot open {url}: {error}") from None
    system.dircache.use_listings_cache = False  # It would hide what other machines have written.
    return _OPENED.setdefault(id(system), system), path


def request(url: Location, action: Callable[[Any, str], Result], tries: int = 2) -> Result:
    """Call `action(*open_url(url))`, and turn any failure into an `OSError` that names the URL.

    A client reads its credentials only once, so one that fails is replaced before the next try.
    A missing file is a `FileNotFoundError`, and refused access is a `PermissionError`.
    """
    attempts = count(1)
    while True:
        system, path = open_url(url)
        try:
            return action(system, path)
        except FileNotFoundError as error:
            raise OSError(errno.ENOENT, "No such file or bucket", str(url)) from error
        except Exception as error:  # Each store's client has its own kinds of error.
            if on_disk(system) and isinstance(error, OSError):
                raise OSError(error.errno, error.strerror or str(error), str(url)) from error
            if (attempt := next(attempts)) == tries:
                raise OSError(*cause(error), str(url)) from error
        if _OPENED.pop(id(system), None):
            system.clear_instance_cache()
        time.sleep(0.1 * 2**attempt)


def on_disk(system: Any) -> bool:
    """Whether it is this machine's file system, which a file:// URL names too."""
    return getattr(system, "local_file", False)


def cause(error: Exception) -> tuple[int, str]:
    told = error.__cause__ if None in error.args else error  # Ceph's errors have only a code.
    text = getattr(told, "strerror", None) or " ".join(str(told).split()) or type(told).__name__
    text = _USER_OR_QUERY.sub("", text)  # It may quote an endpoint, or a signed request.
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(error, PermissionError) or status in (401, 403) or _REFUSED.match(text):
        return errno.EACCES, f"{text.rstrip('.')}; check or renew the credentials"
    return errno.EIO, text
