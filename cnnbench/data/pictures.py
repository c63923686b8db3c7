"""Decodes one picture, of any size and mode, to a square of 8-bit RGB."""

import io
import struct
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cnnbench.errors import BadInput

# Named one by one, because some of Pillow's other formats start outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm")
MAX_PIXELS = 80_000_000


def decode(content: bytes, size: int, file: object) -> Image.Image:
    """The largest centred square, upright, scaled to `size`, with transparency shown as white."""
    try:
        # Pillow warns of damaged metadata, which does not matter here, and of sizes that are refused below.
        with warnings.catch_warnings(action="ignore"):
            picture = Image.open(io.BytesIO(content), formats=_FORMATS)
            picture.draft(None, (2 * size, 2 * size))  # JPEG decodes much faster at a reduced scale
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(picture, in_place=True)
            return ImageOps.fit(_opaque_rgb(_eight_bit(picture)), (size, size), Image.Resampling.BICUBIC)
    except Image.DecompressionBombError as error:
        raise BadInput(f"{file} has over {MAX_PIXELS:,} pixels. Scale it down or remove it.") from error
    except UnidentifiedImageError as error:
        raise ValueError("it is not a picture") from error
    except (SyntaxError, TypeError, LookupError, OverflowError, struct.error) as error:
        raise ValueError("it cannot be decoded") from error


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper pictures at 255, which leaves them almost all white."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.nan_to_num(np.asarray(picture, np.float32))
    white = 65535 if picture.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))


def _opaque_rgb(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
