"""What a `podTemplate` may say, and how the pool's template and a role's become one.

A template is a patch of the operator's pod. Combining two gives a patch with the effect of one after the
other, so code that reads a role's template needs to know nothing of the pool's.
"""

import copy
from typing import Any

from tercet_core.resources.pool import InferencePool
from tercet_core.resources.role import RoleSpec

MAIN_CONTAINER = "main"
"""In the pool's template, the name of each role's own container."""
DIRECTIVE = "$patch"
REPLACE = {DIRECTIVE: "replace"}
"""In a mapping or as an item of a list, it discards what was there."""
REPLACED_ITEMS = ("volumes", "env", "resourceClaims")
"""Each item of these lists has exactly one source, so merging two of them would give an invalid one."""

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "claims": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_STRING_MAPS = ("labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes", "options")
"""Users choose the keys of these, so `env` there is no list of variables."""

Patch = dict[str, Any]


def merge_key(parent: object, field: str) -> str | None:
    """The key that identifies the items of a list. None if the field is no list that merges."""
    return None if parent in _STRING_MAPS else _MERGE_KEYS.get(field)


def has_key(item: object, key: str) -> bool:
    return isinstance(item, dict) and isinstance(item.get(key), str | int)


def deletes(value: object) -> bool:
    return value is None or (isinstance(value, dict) and value.get(DIRECTIVE) == "delete")


def with_pool_template(pool: InferencePool) -> InferencePool:
    """The pool with its own template under each role's."""
    spec = pool.spec
    if not (shared := spec.pod_template):
        return pool
    roles = {
        role: it.model_copy(update={"pod_template": combine(_under(shared, role, it), it.pod_template or {})})
        for role, it in (*spec.scalable().items(), ("gateway", spec.gateway))
    }
    return pool.model_copy(update={"spec": spec.model_copy(update=roles)})


def _under(template: Patch, role: str, spec: RoleSpec) -> Patch:
    """The pool's template for a role, without the image and the amounts that the role's own fields give.

    A request and a limit go together, since the pool's limit could be below the role's request.
    """
    template = copy.deepcopy(for_role(template, role))
    main = RoleSpec.model_construct(pod_template=template).container_patch(role)
    if spec.image:
        main.pop("image", None)
    if spec.resources and isinstance(resources := main.get("resources"), dict):
        own = spec.resources.requests | spec.resources.limits
        for kind in ("requests", "limits"):
            if isinstance(amounts := resources.get(kind), dict):
                resources[kind] = {name: it for name, it in amounts.items() if name not in own}
    return template


def for_role(template: Patch, role: str) -> Patch:
    """The pool's template, with the main container under the role's name."""
    match template:
        case {"spec": {"containers": list(containers)}}:
            renamed = [
                it | {"name": role} if has_key(it, "name") and it["name"] == MAIN_CONTAINER else it
                for it in containers
            ]
            return template | {"spec": template["spec"] | {"containers": renamed}}
    return template


def combine(first: Patch, second: Patch, parent: str = "") -> Patch:
    """Never fails. What is malformed in `second` is kept, and is reported when the pod is rendered."""
    if DIRECTIVE in second:
        return second
    if deletes(first):
        return second | REPLACE
    combined = first | second
    for field, later in second.items():
        if field not in first:
            continue
        earlier = first[field]
        if isinstance(later, dict) and (earlier is None or isinstance(earlier, dict)):
            combined[field] = combine(REPLACE if earlier is None else earlier, later, field)
        elif isinstance(later, list) and (key := merge_key(parent, field)):
            combined[field] = _combine_lists([REPLACE] if deletes(earlier) else earlier, later, field, key)
    return combined


def _combine_lists(first: object, second: list[Any], field: str, key: str) -> list[Any]:
    if not isinstance(first, list) or not all(has_key(item, key) for item in second):
        return second
    items: dict[object, Patch] = {}
    for item in (*first, *second):
        if has_key(item, key):
            merges = item[key] in items and field not in REPLACED_ITEMS
            items[item[key]] = combine(items[item[key]], item) if merges else item
    return [*([REPLACE] if REPLACE in first else []), *items.values()]
