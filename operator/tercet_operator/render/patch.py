"""Merges a workload's `podTemplate` over ours, as a strategic merge patch does.

Mappings merge, null removes, lists of named things merge by name and other lists are replaced. The API server
could do this, but `tercet render` has none.
"""

import copy
from typing import Any

from tercet_core.errors import FieldError, FieldPath
from tercet_operator.kube.kinds import Object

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


def patch_template(template: Object, patch: Object, path: FieldPath) -> Object:
    """A new template that shares nothing with the arguments. Errors name fields from `path` on."""
    return copy.deepcopy(_merge_mapping(template, patch, path))


def _merge_mapping(base: Object, patch: Object, path: FieldPath) -> Object:
    if patch.get(_DIRECTIVE) not in (None, "replace"):
        raise FieldError((*path, _DIRECTIVE), "use replace or delete")
    merged = {} if patch.get(_DIRECTIVE) else dict(base)
    for field, value in patch.items():
        if value is None or _deletes(value):
            merged.pop(field, None)
        elif field != _DIRECTIVE:
            merged[field] = _merge_field(field, merged.get(field), value, (*path, str(field)))
    return merged


def _merge_field(field: str, base: Any, patch: Any, path: FieldPath) -> Any:
    needs_list = isinstance(base, list) or field in _MERGE_KEYS or field == "supplementalGroups"
    if needs_list and not isinstance(patch, list):
        raise FieldError(path, "must be a list")
    if isinstance(patch, dict):
        return _merge_mapping(base if isinstance(base, dict) else {}, patch, path)
    if isinstance(base, dict):
        raise FieldError(path, "must be a mapping")
    if isinstance(patch, list) and field in _MERGE_KEYS:
        return _merge_list(field, base or [], patch, path)
    return patch


def _merge_list(field: str, base: list[Any], patch: list[Any], path: FieldPath) -> list[Any]:
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    for index, item in enumerate(patch):
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise FieldError((*path, index), f"needs a {key}, which says what it changes or adds")
        if _deletes(item):
            items.pop(item[key], None)
        else:
            old = {} if field in _REPLACED_ITEMS else items.get(item[key], {})
            items[item[key]] = _merge_mapping(old, item, (*path, index))
    return list(items.values())


def _deletes(value: Any) -> bool:
    return isinstance(value, dict) and value.get(_DIRECTIVE) == "delete"
