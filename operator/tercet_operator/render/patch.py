"""Merge a role's `podTemplate` over ours, as a strategic merge patch does.

Mappings merge, null removes, lists of named things merge by name and other lists are replaced. The API server
could do this, but `tercet render` has none.
"""

import copy
from typing import Any

from tercet_core.errors import ManifestError

_DIRECTIVE = "$patch"
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# A volume or a variable has exactly one source, so merging two of them would give an invalid one.
_REPLACED_ITEMS = {"volumes", "env"}


def patch_template(template: dict[str, Any], patch: dict[str, Any], path: str) -> dict[str, Any]:
    """A new template that shares nothing with the arguments. Errors name fields from `path` on."""
    return copy.deepcopy(_merge_mapping(template, patch, path))


def _merge_mapping(base: dict[str, Any], patch: dict[str, Any], path: str) -> dict[str, Any]:
    if patch.get(_DIRECTIVE) not in (None, "replace"):
        raise ManifestError(f"{path}.{_DIRECTIVE}: use replace or delete")
    merged = {} if patch.get(_DIRECTIVE) else dict(base)
    for field, value in patch.items():
        if value is None or _deletes(value):
            merged.pop(field, None)
        elif field != _DIRECTIVE:
            merged[field] = _merge_field(field, merged.get(field), value, f"{path}.{field}")
    return merged


def _merge_field(field: str, base: Any, patch: Any, path: str) -> Any:
    if (isinstance(base, list) or field in _MERGE_KEYS or field == "supplementalGroups") and not isinstance(
        patch, list
    ):
        raise ManifestError(f"{path}: must be a list")
    if isinstance(patch, dict):
        return _merge_mapping(base if isinstance(base, dict) else {}, patch, path)
    if isinstance(base, dict):
        raise ManifestError(f"{path}: must be a mapping")
    if isinstance(patch, list) and field in _MERGE_KEYS:
        return _merge_list(field, base or [], patch, path)
    return patch


def _merge_list(field: str, base: list[Any], patch: list[Any], path: str) -> list[Any]:
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    for index, item in enumerate(patch):
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise ManifestError(f"{path}[{index}]: needs a {key}, which says what it changes or adds")
        if _deletes(item):
            items.pop(item[key], None)
        else:
            old = {} if field in _REPLACED_ITEMS else items.get(item[key], {})
            items[item[key]] = _merge_mapping(old, item, f"{path}[{index}]")
    return list(items.values())


def _deletes(value: Any) -> bool:
    return isinstance(value, dict) and value.get(_DIRECTIVE) == "delete"
