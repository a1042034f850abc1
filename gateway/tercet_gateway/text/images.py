"""Checks the images that clients send. Only inline data is accepted, so nothing is ever fetched.

The gateway reads an image's header, and leaves its pixels to the worker, unless the client asks to shrink it,
the worker would misread them, or the worker has failed on them.
"""

import base64
import io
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
_DETAILS = ("auto", "low", "high", "original")
_DEEP_GREY = "I;16"
"""Pillow converts this mode to RGB by clipping at 255, so a worker would see nearly all of it as white."""

warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # Our own limit is lower.


class ImageError(Exception):
    """An image cannot be used. The message reads as a sentence after its place in the request."""


def read_image(source: ImageSource, tenant: str) -> Image:
    """The file's own header decides its format, since clients often declare the wrong one."""
    data = _inline_data(source.url)
    if source.detail not in _DETAILS:
        raise ImageError("an image's detail must be auto, low, high or original")
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_IMAGE_PIXELS:
                raise ImageError(_TOO_MANY_PIXELS)
            kind, pixels = picture.get_format_mimetype(), picture.width * picture.height
            shrink = source.detail == "low" and max(picture.size) > max(_LOW_DETAIL)
            if shrink or picture.mode == _DEEP_GREY:
                kind, data = "image/png", _rewritten(picture, shrink=shrink)
    except ImageError:
        raise
    except PIL.Image.DecompressionBombError:
        raise ImageError(_TOO_MANY_PIXELS) from None
    except Exception:  # Pillow's readers raise errors of many kinds for a damaged file.
        raise ImageError("the image is damaged, or is not PNG, JPEG, GIF or WebP") from None
    return Image(
        f"data:{kind};base64,{base64.b64encode(data).decode()}", digest(tenant.encode(), data), pixels
    )


def is_intact(image: Image) -> bool:
    """Whether its pixels can be decoded. It takes long enough to need a thread."""
    try:
        with PIL.Image.open(io.BytesIO(_inline_data(image.data_url)), formats=_FORMATS) as picture:
            picture.load()
    except Exception as error:
        return isinstance(error, MemoryError)  # Only that is no fault of the image's.
    return True


def _inline_data(url: str) -> bytes:
    header, comma, text = url.partition(",")
    if not (comma and header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        raise ImageError(
            "no URL or file id is fetched; send the image itself as base64 data, "
            "which in a URL is data:image/png;base64,..."
        )
    try:
        digits = text.encode().translate(None, b" \t\r\n")
        data = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ImageError("the image's data is not valid base64") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(f"the image is over {MAX_IMAGE_BYTES >> 20} MiB")
    return data


def _rewritten(picture: PIL.Image.Image, *, shrink: bool) -> bytes:
    """An upright PNG of 8 bits. It has no colour profile, which workers ignore, or refuse if it is large."""
    if picture.mode == _DEEP_GREY:
        picture = picture.point(lambda level: level / 257).convert("L")
        picture.info.pop("transparency", None)
    elif picture.mode not in ("RGB", "RGBA", "L") or "transparency" in picture.info:
        picture = picture.convert("RGBA")  # Neither a palette's indices nor a colour key can be averaged.
    if shrink:
        picture.thumbnail(_LOW_DETAIL)
    PIL.ImageOps.exif_transpose(picture).save(file := io.BytesIO(), "PNG", icc_profile=None)
    return file.getvalue()
