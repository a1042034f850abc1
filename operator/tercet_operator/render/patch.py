"""Merges a workload's `podTemplate` over ours, as a strategic merge patch does.

Mappings merge, null removes, lists of named things merge by name and other lists are replaced. The API server
could do this, but `tercet render` has none.
"""

import copy
from typing import Any

from tercet_core.errors import FieldError, FieldPath
from tercet_core.resources.pod_template import DIRECTIVE, REPLACE, REPLACED_ITEMS, deletes, has_key, merge_key
from tercet_operator.kube.kinds import Object


def patch_template(template: Object, patch: Object, path: FieldPath) -> Object:
    """A new template that shares nothing with the arguments. Errors name fields from `path` on."""
    return copy.deepcopy(_merge_mapping(template, patch, path))


def _merge_mapping(base: Object, patch: Object, path: FieldPath) -> Object:
    if patch.get(DIRECTIVE) not in (None, "replace"):
        raise FieldError((*path, DIRECTIVE), "use replace or delete")
    merged = {} if patch.get(DIRECTIVE) else dict(base)
    for field, value in patch.items():
        if deletes(value):
            merged.pop(field, None)
        elif field != DIRECTIVE:
            key = merge_key(path[-1] if path else None, field)
            merged[field] = _merge_field(field, key, merged.get(field), value, (*path, str(field)))
    return merged


def _merge_field(field: str, key: str | None, base: Any, patch: Any, path: FieldPath) -> Any:
    needs_list = isinstance(base, list) or key or field == "supplementalGroups"
    if needs_list and not isinstance(patch, list):
        raise FieldError(path, "must be a list")
    if isinstance(patch, dict):
        return _merge_mapping(base if isinstance(base, dict) else {}, patch, path)
    if isinstance(base, dict):
        raise FieldError(path, "must be a mapping")
    return _merge_list(field, key, base or [], patch, path) if key else patch


def _merge_list(field: str, key: str, base: list[Any], patch: list[Any], path: FieldPath) -> list[Any]:
    items = {} if REPLACE in patch else {item[key]: item for item in base}
    for index, item in enumerate(patch):
        if item == REPLACE:
            continue
        if not has_key(item, key):
            raise FieldError((*path, index), f"needs a {key}, which says what it changes or adds")
        if deletes(item):
            items.pop(item[key], None)
        else:
            old = {} if field in REPLACED_ITEMS else items.get(item[key], {})
            items[item[key]] = _merge_mapping(old, item, (*path, index))
    return list(items.values())
