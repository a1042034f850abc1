"""The base class and the validators of every part of a resource.

`tercet validate` and the API server must accept the same manifests. So each kind of check is declared once,
and gives both a pydantic validator and the equivalent schema keyword or CEL rule.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Final, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel
from pydantic.annotated_handlers import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

GROUP: Final = "tercet.dev"
VERSION: Final = "v1alpha1"
API_VERSION: Final = f"{GROUP}/{VERSION}"


@dataclass(frozen=True)
class ValidationRule:
    """A check across the fields of a section, in CEL for the API server and in Python for Tercet."""

    message: str
    cel: str
    holds: Callable[[Any], bool]
    fix: str = ""

    def to_schema(self) -> dict[str, str]:
        """An entry of `x-kubernetes-validations`."""
        return {"message": str(self), "rule": self.cel}

    def __str__(self) -> str:
        return f"{self.message}; {self.fix}" if self.fix else self.message


class Section(BaseModel):
    """An object in a manifest. Its fields are camelCase there, and null means absent, as in Kubernetes."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        extra="forbid",
        strict=True,
        frozen=True,
        use_attribute_docstrings=True,
    )
    rules: ClassVar[tuple[ValidationRule, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        """The section as a manifest spells it."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        known = {field.alias for field in cls.model_fields.values()}
        return {key: item for key, item in value.items() if item is not None or key not in known}

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(str(rule))
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, core: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core)
        if cls.rules:
            validations = [rule.to_schema() for rule in cls.rules]
            handler.resolve_ref_schema(schema)["x-kubernetes-validations"] = validations
        return schema


@dataclass(frozen=True)
class StringFormat:
    """Annotates a string with its pattern, which must mean the same in Python and in Go."""

    pattern: str
    max_length: int
    advice: str

    def check(self, value: str) -> str:
        if len(value) > self.max_length:
            raise ValueError(f"has {len(value)} characters; use at most {self.max_length}")
        if not re.fullmatch(self.pattern, value):
            raise ValueError(f"{value[:80]!r} is not valid; {self.advice}")
        return value

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(self, core: CoreSchema, _: GetJsonSchemaHandler) -> JsonSchemaValue:
        return {"type": "string", **self.keywords()}

    def keywords(self) -> JsonSchemaValue:
        return {"pattern": f"^{self.pattern}$", "maxLength": self.max_length}


def _check_unique_names(items: list[Any]) -> list[Any]:
    names = [item.name for item in items]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"the name {name!r} is used more than once; rename or remove one")
    return items


UNIQUE_NAMES = (
    AfterValidator(_check_unique_names),
    Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}),
)
"""Annotates a list of sections in which each has a different `name`."""


def _without_nulls(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if item is not None}


_Value = TypeVar("_Value")
Map = Annotated[dict[str, _Value], BeforeValidator(_without_nulls)]
"""A mapping whose keys the user chooses. A null value means absent."""
AnyFields = Annotated[dict[str, Any], Field(json_schema_extra={"x-kubernetes-preserve-unknown-fields": True})]

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(\.{_LABEL})*"

Namespace = Annotated[str, StringFormat(_LABEL, 63, "use lower-case letters, digits and '-'")]
ObjectName = Annotated[str, StringFormat(_SUBDOMAIN, 253, "use lower-case letters, digits, '-' and '.'")]
_QUALIFIED_NAME = f"{_SUBDOMAIN}/[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?"
ResourceName = Annotated[str, StringFormat(_QUALIFIED_NAME, 317, "write it like nvidia.com/gpu")]
_LABEL_KEY = f"({_SUBDOMAIN}/)?[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?"
LabelKey = Annotated[str, StringFormat(_LABEL_KEY, 317, "write it like topology.kubernetes.io/zone")]
Image = Annotated[str, StringFormat("[!-~]+", 512, "write it like example.com/tercet:0.1.0")]
