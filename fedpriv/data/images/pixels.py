"""From an image as a table holds it to an array of bytes, [channels, height, width]."""

import io
import math
import re
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, shown

Shape = tuple[int, int, int]  # channels, height, width
LONGEST_SIDE = 1024
# Pillow knows more, but reads some of them by starting other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA")
_BACKGROUND = (128, 128, 128, 255)  # behind what is transparent: black and white both show on it


class UnreadableImageError(Exception):
    """Its message completes a sentence that begins with "The image"."""


@dataclass(frozen=True)
class ImageSize:
    """What every image is converted to. Without `channels`, each keeps its own."""

    height: int
    width: int
    channels: int | None = None

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Read 32, 32x32 or 32x32x3."""
        if text is None:
            return None
        side = r"([1-9][0-9]{0,3})"
        if found := re.fullmatch(rf"{side}(?:[x×]{side}(?:[x×]([13]))?)?", text.lower().strip()):
            height, width = int(found[1]), int(found[2] or found[1])
            if max(height, width) <= LONGEST_SIDE:
                return cls(height, width, int(found[3]) if found[3] else None)
        raise InputError(
            f"`image_size` is {shown(text)}; give HEIGHTxWIDTHxCHANNELS, such as 32x32x3, with "
            f"sides of at most {LONGEST_SIDE:,} and 1 or 3 channels."
        )

    @classmethod
    def of(cls, shape: Shape) -> Self:
        """Return the size that gives arrays of this shape."""
        return cls(shape[1], shape[2], shape[0])

    def __str__(self) -> str:
        return "x".join(str(part) for part in (self.height, self.width, self.channels) if part)


def decode_image(cell: Any, size: ImageSize | None) -> NDArray[np.uint8]:
    """Return the pixels of an encoded image or of an array of numbers, converted to `size`."""
    from PIL import Image

    if isinstance(cell, bytes):
        image = _open(cell)
    elif isinstance(cell, list | np.ndarray):
        image = _opaque(Image.fromarray(_from_numbers(cell, size)))
    elif isinstance(cell, str):
        raise UnreadableImageError("is a name or a text, where the image itself should be")
    else:
        raise UnreadableImageError("is missing, or is neither an image file nor an array")
    channels = (size and size.channels) or (1 if image.mode in _GREY_MODES else 3)
    image = image.convert("L" if channels == 1 else "RGB")
    if size is not None:
        image = image.resize((size.width, size.height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def is_flat_colour(cell: Any, size: ImageSize | None) -> bool:
    """Say whether a cell is a flat list of three channels, whose order it does not tell."""
    if size is None or size.channels != 3 or not isinstance(cell, list | np.ndarray):
        return False
    return len(cell) == 3 * size.height * size.width and np.ndim(cell[0]) == 0


def _open(content: bytes) -> Any:
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=_FORMATS))
            if image.mode.startswith("I"):  # 16 or 32 bits, which converting would clip
                return Image.fromarray(_from_wide_integers(np.asarray(image)))
            if image.mode == "F":
                return Image.fromarray(_from_numbers(np.asarray(image), None))
            return _opaque(image)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise UnreadableImageError("is too large to decode") from None
    except UnreadableImageError:
        raise
    except Exception:  # Pillow's decoders raise many kinds
        raise UnreadableImageError(f"is damaged, or is none of {', '.join(_FORMATS)}") from None


def _opaque(image: Any) -> Any:
    """Return the image in grey or in RGB, on the background where it is transparent."""
    from PIL import Image

    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, _BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert(mode)


def _from_wide_integers(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Read the values as having 8, 12 or 16 bits: the fewest that hold this image's largest."""
    if values.min() < 0 or values.max() >= 1 << 16:
        raise UnreadableImageError("has values outside 0 to 65,535")
    if values.max() < 1 << 8:
        return _from_numbers(values, None)
    extra_bits = 4 if values.max() < 1 << 12 else 8
    return np.asarray(values >> extra_bits, np.uint8)


def _from_numbers(cell: Any, size: ImageSize | None) -> NDArray[np.uint8]:
    """Return [height, width] or [height, width, 3 or 4]. An image's own values tell their scale."""
    try:
        values = np.array(cell, dtype=np.float32)
    except (TypeError, ValueError, OverflowError):
        raise UnreadableImageError("is not a rectangular array of numbers") from None
    if values.size == 0 or not 0 <= values.min() <= values.max() <= 255:
        raise UnreadableImageError("is empty, or has values outside both 0 to 1 and 0 to 255")
    if values.ndim == 1:
        values = _unflatten(values, size)
    if values.ndim == 3 and values.shape[2] not in (1, 3, 4) and values.shape[0] in (1, 3):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] in (1, 3, 4):
        values = values[:, :, 0] if values.shape[2] == 1 else values
    elif values.ndim != 2:
        raise UnreadableImageError(f"is an array of the shape {values.shape}")
    pixels: NDArray[np.uint8] = np.rint(values * (255 if values.max() <= 1 else 1)).astype(np.uint8)
    return pixels


def _unflatten(values: NDArray[np.float32], size: ImageSize | None) -> NDArray[np.float32]:
    if size is not None and len(values) == size.height * size.width * (size.channels or 1):
        return values.reshape(size.height, size.width, -1)
    side = math.isqrt(len(values))
    if side * side != len(values):
        raise UnreadableImageError(
            f"is a flat list of {len(values):,} numbers, which is no square and not `image_size`"
        )
    return values.reshape(side, side)
