"""What the APIs' messages share: the fields that clients add, and OpenAI's typed content parts."""

from collections.abc import Mapping

from tercet_gateway.http.common.body import WarningModel
from tercet_gateway.text.conversation import Attachment, ImageSource, Part
from tercet_gateway.types.errors import invalid, unsupported

_ATTACHMENT_FIELDS = ("audio", "images", "videos", "files", "attachments", "experimental_attachments")
_REFUSED_FIELDS = ("tool_calls", "function_call", "prefix", "partial", "tools")
"""These would change the output. An API that honours one declares it as a field of its message."""
_SDK_FIELDS = ("id", "type", "status", "annotations", "parsed", "cache_control", "provider_specific_fields")
"""SDKs and proxies add these to a reply that they send back as history. They are ignored."""
_IMAGE_PARTS = ("image_url", "input_image")
_KNOWN = frozenset((*_ATTACHMENT_FIELDS, *_REFUSED_FIELDS, *_SDK_FIELDS))


class RequestMessage(WarningModel):
    """A message of any API, with the extra fields that clients of other APIs and servers add."""

    def read_added_fields(self, param: str, warnings: list[str]) -> list[Attachment]:
        """Returns the attachments beside the content. Raises RequestError for a field that is refused."""
        if not (added := self.model_extra):
            return []
        self.warn_of_unknown(param, warnings, _KNOWN)
        for name in _REFUSED_FIELDS:
            if added.get(name):
                raise unsupported(f"{name} in a message is not supported", f"{param}.{name}")
        paths = {name: f"{param}.{name}" for name in _ATTACHMENT_FIELDS if added.get(name)}
        return [Attachment(name, path, f"{path} is not supported;") for name, path in paths.items()]


def read_parts(content: object, fields: Mapping[str, str], param: str) -> tuple[Part, ...]:
    """`fields` maps a part's type to the field with its text. A part of any other type is an attachment."""
    if isinstance(content, str):
        return (content,)
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise invalid(f"{param}: must be a string or a list of parts", param)
    parts: list[Part] = []
    for part in content:
        if not isinstance(kind := part.get("type"), str):
            raise invalid(f"{param}: each part needs the string 'type'", param)
        if kind in _IMAGE_PARTS:
            parts.append(Attachment(kind, param, image=_image_source(part)))
        elif kind not in fields:
            parts.append(Attachment(kind, param))
        elif isinstance(text := part.get(fields[kind]), str):
            parts.append(text)
        else:
            raise invalid(f"{param}: a part of type {kind} needs the string '{fields[kind]}'", param)
    return tuple(parts)


def _image_source(part: Mapping[str, object]) -> ImageSource:
    """Chat completions put the URL and the detail in an object, and Responses do not."""
    given = part.get("image_url")
    url, detail = (
        (given.get("url"), given.get("detail")) if isinstance(given, dict) else (given, part.get("detail"))
    )
    return ImageSource(url if isinstance(url, str) else "", "auto" if detail is None else str(detail))
