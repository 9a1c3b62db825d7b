"""SeaweedFS's S3 server, on this machine alone."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import s3fs

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "testing"}
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


class Server:
    def __init__(self, folder, volume_megabytes=16):
        with ExitStack() as stack:
            held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            ports = {name: one.getsockname()[1] for name, one in zip(_PORTS, held, strict=True)}
        self._folder, self._options = folder, [f"-{name}={port}" for name, port in ports.items()]
        self._options.append(f"-master.volumeSizeLimitMB={volume_megabytes}")
        self.environment = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_MAX_ATTEMPTS": "2"}
        self.environment |= {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }

    @contextmanager
    def running(self):
        """Starts the server, and points this process and its children at it."""
        s3fs.S3FileSystem.clear_instance_cache()  # which would still point at an earlier server
        with mock.patch.dict(os.environ, self.environment):
            self.start()
            try:
                yield self
            finally:
                self.kill()

    def start(self):
        """With `environment` set."""
        command = [
            "weed",
            "server",
            "-s3",
            f"-dir={self._folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            *self._options,
        ]
        command += [
            "-volume.max=64",
            "-volume.minFreeSpace=0",
            "-s3.port.iceberg=0",
            "-master.telemetry=false",
            "-master.electionTimeout=1s",
            "-master.peers=none",
        ]
        with (log := self._folder / "log").open("a") as file:
            self._process = subprocess.Popen(command, cwd=self._folder, env=os.environ | KEYS, stdout=file, stderr=file)
        self.files, deadline = s3fs.S3FileSystem(use_listings_cache=False), time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(Exception):
                self.files.makedirs("bucket", exist_ok=True)
                return self.files.pipe_file("bucket/ready", b"." * 4096)
            time.sleep(0.3)
        raise AssertionError(log.read_text()[-3000:])

    def kill(self):
        self._process.kill()
        self._process.wait()
