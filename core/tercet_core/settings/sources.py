"""The forms of a model's `source`. The API server checks the same pattern."""

from pathlib import Path, PurePosixPath

CLAIMS_FOLDER = Path("/var/lib/tercet/claims")
"""In a pod, the claim of each `pvc://` source is mounted in this folder, under its name."""

_CHARACTER = r"[^\x00-\x1f]"
_PATH = r"(/\.{0,2}[^./\x00-\x1f][^/\x00-\x1f]*)*/?"  # It has no empty step, `.` or `..`.
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_REGISTRY = rf"(({_LABEL}(\.{_LABEL})+|localhost)(:[0-9]+)?|({_LABEL}|\[[0-9a-f:]+\]):[0-9]+)"
_REPOSITORY = r"(/[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*)+"
_FORMS = (
    rf"[/.~]{_CHARACTER}*",
    rf"[^:\x00-\x1f]+(:[^/\x00-\x1f]{_CHARACTER}*)?",  # A hub id, or a relative folder.
    rf"pvc://{_LABEL}(\.{_LABEL})*{_PATH}",
    rf"s3://[A-Za-z0-9][-A-Za-z0-9._]*[A-Za-z0-9]{_PATH}",
    rf"oci://{_REGISTRY}{_REPOSITORY}(:[A-Za-z0-9_][-A-Za-z0-9_.]*)?(@sha256:[0-9a-f]{{64}})?",
)
SOURCE_PATTERN = f"({'|'.join(_FORMS)})"
SOURCE_FORMS = "a hub id, a folder, pvc://claim/path, s3://bucket/path or oci://registry/repository:tag"


def is_path(source: str) -> bool:
    """Whether the source can only be a folder. `owner/name` may be a folder or a hub id."""
    return source.startswith(("/", ".", "~"))


def scheme_of(source: str) -> str | None:
    return source.partition("://")[0] if "://" in source and not is_path(source) else None


def split_url(source: str) -> tuple[str, str]:
    """The claim, bucket or registry, and the path in it."""
    owner, _, path = source.partition("://")[2].partition("/")
    return owner, path.rstrip("/")


def claim_of(source: str) -> str | None:
    return split_url(source)[0] if scheme_of(source) == "pvc" else None


def stays_inside(name: str) -> bool:
    """Whether a file's name, which a remote source chose, stays in the folder that it is joined to."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name
