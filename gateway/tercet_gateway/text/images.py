"""Checks the images that clients send. Only inline data is accepted, so nothing is ever fetched.

The gateway reads an image's header, and leaves its pixels to the worker, unless the client asks to shrink it.
"""

import base64
import io
import threading
import warnings

import PIL.Image
import PIL.ImageOps

from tercet_gateway.text.conversation import ImageSource
from tercet_gateway.types.images import Image
from tercet_proto.keys import digest

MAX_IMAGES = 100
MAX_IMAGE_BYTES = 10 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_TOTAL_PIXELS = 2 * MAX_IMAGE_PIXELS
MAX_TOTAL_BYTES = 64 << 20
"""Both are of one request, times its choices. Each is sent the images, and a worker decodes all at once."""

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_LOW_DETAIL = (512, 512)
_TOO_MANY_PIXELS = f"the image has over {MAX_IMAGE_PIXELS:,} pixels; scale it down"
_SHRINKING = threading.Lock()
"""One image at a time is decoded, which bounds the gateway's memory."""

warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # Our own limit is lower.


class ImageError(Exception):
    """An image cannot be used. The message reads as a sentence after its place in the request."""


def read_image(source: ImageSource, tenant: str) -> Image:
    """The file's own header decides its format, since clients often declare the wrong one."""
    data = _inline_data(source.url)
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_IMAGE_PIXELS:
                raise ImageError(_TOO_MANY_PIXELS)
            kind, pixels = picture.get_format_mimetype(), picture.width * picture.height
            if source.low_detail and max(picture.size) > max(_LOW_DETAIL):
                kind, data = "image/png", _shrunk(picture)
    except ImageError:
        raise
    except PIL.Image.DecompressionBombError:
        raise ImageError(_TOO_MANY_PIXELS) from None
    except Exception:  # Pillow's readers raise errors of many kinds for a damaged file.
        raise ImageError("the image is damaged, or is not PNG, JPEG, GIF or WebP") from None
    return Image(
        f"data:{kind};base64,{base64.b64encode(data).decode()}", digest(tenant.encode(), data), pixels
    )


def _inline_data(url: str) -> bytes:
    header, comma, text = url.partition(",")
    if not (comma and header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        raise ImageError(
            "no URL or file id is fetched; send the image itself as base64 data, "
            "which in a URL is data:image/png;base64,..."
        )
    try:
        data = base64.b64decode(text.encode().translate(None, b"\r\n"), validate=True)
    except ValueError:
        raise ImageError("the image's data is not valid base64") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(f"the image is over {MAX_IMAGE_BYTES >> 20} MiB")
    return data


def _shrunk(picture: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    with _SHRINKING:
        if picture.mode not in ("RGB", "RGBA", "L"):  # A palette's indices cannot be averaged.
            picture = picture.convert("RGBA")
        picture.thumbnail(_LOW_DETAIL)
        PIL.ImageOps.exif_transpose(picture).save(file, "PNG")
    return file.getvalue()
