"""A pool's credentials as Kubernetes mounts them: a folder whose files all change at once."""

import tempfile
from pathlib import Path

POOL_NAME = "test.default.svc"


def mount(folder, **entries):
    """Writes or replaces the entries. In their names, `_` stands for a dot."""
    folder.mkdir(exist_ok=True)
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    files = {name.replace("_", "."): data for name, data in entries.items()}
    for name, data in files.items():
        (version / name).write_bytes(data.encode() if isinstance(data, str) else data)
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    return folder


def mount_certificate(folder, authority, name=POOL_NAME, trusted=None, **validity):
    """`authority` is a trustme.CA, and `trusted` a list of them."""
    issued = authority.issue_cert(name, **validity)
    return mount(
        folder,
        ca_crt=b"".join(it.cert_pem.bytes() for it in trusted or [authority]),
        tls_crt=issued.cert_chain_pems[0].bytes(),
        tls_key=issued.private_key_pem.bytes(),
    )
