import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from codistill.errors import InputError
from codistill.options.fields import option, values
from codistill.options.flags import as_flags, parse
from codistill.storage.clients import open_url
from codistill.storage.urls import URL, Location


@dataclass(frozen=True, kw_only=True)
class Places:
    anywhere: Location | None = option("a path or a URL", None)
    here: Path | None = option("a path", None)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("runs/a", Path("runs/a")),
        ("s3://bucket/run/", URL("s3://bucket/run")),
        ("gs://bucket/part-?.hdf5", URL("gs://bucket/part-?.hdf5")),
        ("abfs://container@account/run", URL("abfs://container@account/run")),
        ("simplecache::s3://bucket", URL("simplecache::s3://bucket")),
    ],
)
def test_a_location_is_a_path_or_a_url(text, value):
    config = parse(Places, ["--anywhere", text], "test")
    assert config.anywhere == value
    assert parse(Places, as_flags(values(config)), "test") == config


@pytest.mark.parametrize("flag", ["--anywhere", "--here"])
@pytest.mark.parametrize(
    "text",
    [
        "s3://KEY:hush@bucket/run",
        "s3://KEY:hush/more@bucket/run",
        "sftp://user:hush@127.0.0.1/run",
        "https://hush@127.0.0.1/run",
        "https://127.0.0.1/run?X-Amz-Signature=hush",
    ],
)
def test_credentials_in_a_url_are_refused_and_not_repeated(flag, text):
    with pytest.raises(InputError, match=f"{flag}: must not hold a password") as error:
        parse(Places, [flag, text], "test")
    assert "hush" not in str(error.value)


@pytest.mark.parametrize("text", ["s3://", "s3:/bucket"])
def test_half_a_url_is_refused(text):
    with pytest.raises(InputError, match="must be a whole URL"):
        parse(Places, ["--anywhere", text], "test")


def test_a_scheme_must_be_known_and_installed(monkeypatch):
    with pytest.raises(InputError, match="s4://bucket has an unknown scheme"):
        open_url(URL("s4://bucket"))
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match="gs://bucket needs the 'gcs' extra"):
        open_url(URL("gs://bucket"))
