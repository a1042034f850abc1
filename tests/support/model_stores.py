"""A real S3-compatible server (SeaweedFS) and a real OCI registry (Distribution), and what fills them."""

import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import tarfile
import time
from base64 import b64encode
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

BUCKET, KEY, SECRET = "models", "tercet-test", "s3-secret"
USER, PASSWORD = "puller", "registry-secret"
_PASSWORD_HASH = "$2b$04$TercetTestSaltTercetTevINVQfWAAoW/X51hJJi88.npC/nKZiO"
MANIFEST, INDEX = (f"application/vnd.oci.image.{kind}.v1+json" for kind in ("manifest", "index"))
TAR = "application/vnd.oci.image.layer.v1.tar"


def _program(name):
    if not (path := shutil.which(name)):
        fail = pytest.fail if os.environ.get("TERCET_REQUIRE_STORES") else pytest.skip
        fail(f"there is no {name}; .ci/install-stores installs it")
    return path


def _free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [it.getsockname()[1] for it in sockets]


@contextmanager
def _running(command, folder, is_ready):
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env={"HOME": folder}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()


@dataclass(frozen=True)
class Bucket:
    endpoint: str

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.endpoint,
        }

    def put(self, path, files):
        """Returns the source."""
        credentials = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        store = S3Store(BUCKET, endpoint=self.endpoint, **credentials, **options)
        for name, content in files.items():
            store.put(f"{path}/{name}", content)
        return f"s3://{BUCKET}/{path}"


@contextmanager
def running_s3(folder, host="127.0.0.1"):
    """Only its S3 port is on `host`."""
    parts = ("s3", "filer", "master", "volume")
    names = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "s3.ip.bind": host,
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 16,
    }
    bucket = Bucket(f"http://{host}:{ports['s3.port']}")

    def is_ready():
        try:
            return bucket.put("ready", {"probe": b"1"})
        except (BaseError, OSError):
            return False

    command = [_program("weed"), "server", "-s3", *(f"-{name}={it}" for name, it in options.items())]
    with _running(command, folder, is_ready):
        yield bucket


@dataclass(frozen=True)
class Registry:
    host: str
    client: httpx.Client

    @property
    def environment(self):
        auths = {self.host: {"auth": b64encode(f"{USER}:{PASSWORD}".encode()).decode()}}
        return {"TERCET_PLAIN_HTTP_REGISTRIES": self.host, "DOCKER_AUTH_CONFIG": json.dumps({"auths": auths})}

    def push(self, name, layers, tag="v1"):
        """Each layer is a media type, its bytes and its annotations. Returns the source."""
        config = self._blob(name, "application/vnd.oci.image.config.v1+json", b"{}", {})
        self._manifest(name, tag, MANIFEST, config=config, layers=[self._blob(name, *it) for it in layers])
        return f"oci://{self.host}/{name}:{tag}"

    def push_index(self, name, tags_by_system):
        entries = []
        for system, tag in tags_by_system.items():
            body = self.client.get(f"/v2/{name}/manifests/{tag}", headers={"Accept": MANIFEST}).content
            entries.append(
                _descriptor(MANIFEST, body) | {"platform": {"os": system, "architecture": "arm64"}}
            )
        self._manifest(name, "latest", INDEX, manifests=entries)
        return f"oci://{self.host}/{name}"

    def _manifest(self, name, tag, kind, **fields):
        body = json.dumps({"schemaVersion": 2, "mediaType": kind, **fields})
        url = f"/v2/{name}/manifests/{tag}"
        self.client.put(url, content=body, headers={"Content-Type": kind}).raise_for_status()

    def _blob(self, name, kind, content, annotations):
        entry = _descriptor(kind, content) | {"annotations": annotations}
        upload = self.client.post(f"/v2/{name}/blobs/uploads/").raise_for_status().headers["Location"]
        self.client.put(f"{upload}&digest={entry['digest']}", content=content).raise_for_status()
        return entry


def _descriptor(kind, content):
    return {
        "mediaType": kind,
        "digest": f"sha256:{hashlib.sha256(content).hexdigest()}",
        "size": len(content),
    }


@contextmanager
def running_registry(folder, host="127.0.0.1"):
    """It asks for a password."""
    address = f"{host}:{_free_ports(1)[0]}"
    (folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_HASH}\n")
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": "htpasswd"}},
    }
    (folder / "config.json").write_text(json.dumps(config))

    def is_ready():
        try:
            return client.get("/v2/").is_success
        except httpx.TransportError:
            return False

    with (
        httpx.Client(
            base_url=f"http://{address}", auth=(USER, PASSWORD), trust_env=False, timeout=60
        ) as client,
        _running([_program("docker-registry"), "serve", "config.json"], folder, is_ready),
    ):
        yield Registry(address, client)


def archive(files):
    """A tar of these contents by name. A string in place of bytes makes a symbolic link to it."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def image_layer(files):
    return f"{TAR}+gzip", gzip.compress(archive(files), 1, mtime=0), {}


def modelcar(files):
    base = image_layer({"bin/sh": "busybox", "bin/busybox": b"\x7fELF", "etc/config.json": b"{}"})
    return [base, image_layer({f"models/{name}": content for name, content in files.items()})]


def oras_files(files):
    return [(TAR, content, {"org.opencontainers.image.title": name}) for name, content in files.items()]


def oras_folder(files):
    kind, content, _ = image_layer({f"tiny/{name}": content for name, content in files.items()})
    return [
        (kind, content, {"org.opencontainers.image.title": "tiny", "io.deis.oras.content.unpack": "true"})
    ]


def modelpack(files):
    """Its weights are raw, and each other file is in a tar."""
    layers = []
    for name, content in files.items():
        is_raw = name.endswith(".safetensors")
        kind = f"application/vnd.cncf.model.{'weight.v1.raw' if is_raw else 'weight.config.v1.tar'}"
        layers.append(
            (kind, content if is_raw else archive({name: content}), {"org.cncf.model.filepath": name})
        )
    return layers
