"""Drawn images, and the parts that carry one in each chat API."""

import base64
import io
from dataclasses import replace

from PIL import Image, ImageDraw

from tercet_gateway.text.attachments import as_text


def drawn(colour="red", size=(256, 128), kind="PNG", mark=0):
    """A disc on white. Files with different marks look alike, but no cache takes them for the same."""
    picture, (width, height) = Image.new("RGB", size, "white"), size
    ImageDraw.Draw(picture).circle((width / 2, height / 2), min(size) * 0.4, colour)
    picture.putpixel((0, 0), tuple(mark.to_bytes(3)))
    file = io.BytesIO()
    picture.save(file, kind)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_part(data, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(data), **fields}}


def responses_part(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def messages_part(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def for_text_model(inference, warnings):
    """The request with its attachments refused or left out, as for a model that reads only text."""
    resolved = as_text(inference.messages, {}, takes_images=False)
    warnings += resolved.warnings
    return replace(inference, messages=resolved.messages)
