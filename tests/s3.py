"""Real S3 servers on loopback, for tests and benchmarks: SeaweedFS or MinIO, with one bucket."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

PROGRAMS = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
WEED, MINIO = shutil.which("weed", path=PROGRAMS), shutil.which("minio", path=PROGRAMS)
SERVICES = ("master", "volume", "filer", "s3")
GRPC = 10_000
"""Each service also listens this far above its port."""
PATIENCE = 90


def _free_ports():
    """They lie below those that the system hands out, so that none is taken during an outage."""
    while True:
        first = 12_000 + secrets.randbelow(10_000)
        ports = range(first, first + len(SERVICES))
        with suppress(OSError):
            for port in (*ports, *(port + GRPC for port in ports)):
                socket.create_server(("127.0.0.1", port)).close()
            return ports


@cache
def _session():
    from botocore.session import Session

    return Session()


class S3Server:
    """Use it in a `with` block, and give `environment` to its clients."""

    bucket = "bucket"

    def __init__(self):
        self.scratch = tempfile.TemporaryDirectory(prefix="s3-")
        self.folder = Path(self.scratch.name)
        self.key, self.secret = f"KEY{secrets.token_hex(8).upper()}", secrets.token_hex(20)
        self.ports = dict(zip(SERVICES, _free_ports(), strict=True))
        self.port = self.ports["s3"]
        self.process = None

    @property
    def environment(self):
        """With these variables, a client reads no config file and asks no metadata service."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def url(self, name=None):
        """The URL of a folder in the bucket. Without a name, it is a new one."""
        return f"s3://{self.bucket}/{name or secrets.token_hex(4)}"

    def client(self, **settings):
        """A botocore client, which shares no state with the code under test."""
        from botocore.config import Config

        return _session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            config=Config(**settings),
        )

    def names(self, url):
        """The files under `url`, each with a text that changes whenever it is written."""
        prefix = url.removeprefix(f"s3://{self.bucket}/") + "/"
        pages = self.client().get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.bucket, Prefix=prefix).search("Contents[]")
        return {
            each["Key"].removeprefix(prefix): f"{each['ETag']} {each['LastModified']}"
            for each in filter(None, found)
        }

    def upload(self, folder, url=None):
        """Copy a folder to `url`, or to a new one, and return that."""
        client, url = self.client(), url or self.url()
        for path in filter(Path.is_file, folder.rglob("*")):
            key = f"{url}/{path.relative_to(folder)}".removeprefix(f"s3://{self.bucket}/")
            client.put_object(Bucket=self.bucket, Key=key, Body=path.read_bytes())
        return url

    def download(self, url, folder):
        client = self.client()
        for name in self.names(url):
            key = f"{url}/{name}".removeprefix(f"s3://{self.bucket}/")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            content = client.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            (folder / name).write_bytes(content)
        return folder

    def start(self):
        """Return once it takes writes. After `stop`, it has the same port and the same data."""
        command, variables = self._command()
        env = {"HOME": str(self.folder), "TMPDIR": str(self.folder)} | variables
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log
            )
        self._await_writes()

    def _command(self):
        keys = {"accessKey": self.key, "secretKey": self.secret}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        # One volume is enough, and it would make seven.
        (self.folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
        settings = {f"{service}.port": port for service, port in self.ports.items()} | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
            "master.telemetry": "false",
            "master.electionTimeout": "100ms",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
        }
        return [WEED, "server", *(f"-{name}={value}" for name, value in settings.items())], {}

    def stop(self):
        """End it at once, as an outage would."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None
            for service, port in self.ports.items():  # No flag moves these sockets.
                Path(f"/tmp/seaweedfs-{service}-grpc-{port + GRPC}.sock").unlink(missing_ok=True)

    def _await_writes(self):
        from botocore.exceptions import BotoCoreError, ClientError

        client, deadline = self.client(retries={"max_attempts": 0}), time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=self.bucket)
                for _ in range(2):  # Once it holds any data, it spends 20 s warming up.
                    client.put_object(Bucket=self.bucket, Key="ready", Body=b"ready")
                client.delete_object(Bucket=self.bucket, Key="ready")
                return
            except (BotoCoreError, ClientError):
                time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"it did not start:\n{(self.folder / 'log').read_text()[-3000:]}")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        self.scratch.cleanup()


class MinIO(S3Server):
    """It restarts at once, with whatever `key` and `secret` are by then."""

    def _command(self):
        variables = {"MINIO_ROOT_USER": self.key, "MINIO_ROOT_PASSWORD": self.secret}
        variables |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        return [MINIO, "server", f"--address=127.0.0.1:{self.port}", "data"], variables
