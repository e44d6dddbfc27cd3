"""Pictures as a model's input: resized, cropped, normalized and laid out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qcompiler.data.values import dequantized, is_quantized
from qcompiler.errors import InputError, OptionError
from qcompiler.limits import MAX_PICTURE_SIDE
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
CHANNEL_ORDERS = ("rgb", "bgr")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))
"""An 8-bit input that spans one of these was made to take pixels as they are."""

Numbers = float | Sequence[float]


@dataclass(frozen=True)
class Pictures:
    """How a picture becomes real values. `Data` describes the fields."""

    size: int | Sequence[int] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    channel_order: str = "rgb"

    def __post_init__(self) -> None:
        if self.channel_order not in CHANNEL_ORDERS:
            raise OptionError(f"channel_order is {self.channel_order!r}: choose from rgb, bgr")
        sides, std = _numbers("size", self.size, 1), _numbers("std", self.std, 1)
        _numbers("mean", self.mean, 0)
        if sides.size > 2 or (sides % 1).any() or not 1 <= sides.min() <= MAX_PICTURE_SIDE:
            raise OptionError(f"size is {self.size!r}: give the shorter side, or height and width")
        if std.min() <= 0:
            raise OptionError(f"std is {self.std!r}: give numbers above 0")

    @property
    def is_given(self) -> bool:
        chosen = (self.size, self.mean, self.std)
        return self.channel_order != "rgb" or any(value is not None for value in chosen)

    def read(self, source: "Path | Image | Array", spec: TensorSpec) -> Array:
        """An array holds 8-bit pixels, with its channels first or last."""
        height, width, depth, is_last = _layout(spec)
        image = _opened(source, _MODES[depth])
        pixels = np.asarray(self._fitted(image, width, height)).reshape(height, width, depth)
        if self.channel_order == "bgr" and depth > 1:
            pixels = pixels[..., [2, 1, 0, 3][:depth]]
        values = self._normalized(pixels, spec)
        return (values if is_last else values.transpose(2, 0, 1)).reshape(spec.shape)

    def _fitted(self, image: "Image", width: int, height: int) -> "Image":
        from PIL.Image import Resampling

        sides = [
            int(side) for side in np.ravel((height, width) if self.size is None else self.size)
        ]
        if len(sides) == 1:
            sides = [sides[0] * side // min(image.size) for side in image.size[::-1]]
        if not (height <= sides[0] <= MAX_PICTURE_SIDE and width <= sides[1] <= MAX_PICTURE_SIDE):
            raise InputError(
                f"size makes it {sides[0]}x{sides[1]}, and the model takes {height}x{width}"
            )
        top, left = round((sides[0] - height) / 2), round((sides[1] - width) / 2)
        resized = image.resize((sides[1], sides[0]), Resampling.BILINEAR)
        return resized.crop((left, top, left + width, top + height))

    def _normalized(self, pixels: Array, spec: TensorSpec) -> Array:
        if self.mean is None and self.std is None:
            if not _takes_pixels(spec):
                raise InputError(
                    f"input {spec.name!r} takes real values: give the mean and std that it was "
                    "trained with (--mean, --std). 0 and 1 give 0 to 1; 0.5 and 0.5 give -1 to 1; "
                    "ImageNet's are 0.485,0.456,0.406 and 0.229,0.224,0.225"
                )
            return pixels if spec.dtype == np.uint8 else (pixels ^ 128).view(np.int8)
        mean, std = _numbers("mean", self.mean, 0), _numbers("std", self.std, 1)
        if {mean.size, std.size} - {1, pixels.shape[-1]}:
            raise InputError(f"mean and std need 1 or {pixels.shape[-1]} numbers, as the input has")
        whole = 1 if max(mean.max(), std.max()) > 1 else 255
        return np.asarray((pixels.astype(np.float32) / whole - mean) / std)


def _numbers(name: str, given: Any, default: float) -> Array:
    try:
        values = np.ravel(np.asarray(default if given is None else given, np.float32))
    except (TypeError, ValueError):
        values = np.array([])
    if not values.size or not np.isfinite(values).all():
        raise OptionError(f"{name} is {given!r}: give a number, or a list of them")
    return values


def _layout(spec: TensorSpec) -> tuple[int, int, int, bool]:
    """Return an input's height, width and channels, and whether the channels come last."""
    match spec.shape:
        case (1, height, width, depth) | (height, width, depth) if depth in _MODES:
            return height, width, depth, True
        case (1, depth, height, width) | (depth, height, width) if depth in _MODES:
            return height, width, depth, False
        case (height, width) if height > 1:
            return height, width, 1, True
        case (batch, _, _, _) if batch > 1:
            raise InputError(f"input {spec.name!r} takes {spec}: make its batch 1 (input_shapes)")
    raise InputError(f"it is a picture, and input {spec.name!r} takes {spec}")


def _takes_pixels(spec: TensorSpec) -> bool:
    if spec.dtype not in (np.uint8, np.int8):
        return False
    limits = np.iinfo(spec.dtype)
    ends = dequantized(np.array([limits.min, limits.max], spec.dtype), spec)
    return not is_quantized(spec) or any(
        np.allclose(ends, known, atol=0.02 * np.ptp(known)) for known in _PIXEL_RANGES
    )


def _opened(source: "Path | Image | Array", mode: str) -> "Image":
    from PIL import Image, ImageOps

    try:
        if isinstance(source, np.ndarray):
            pixels = np.squeeze(source)
            is_first = pixels.ndim == 3 and pixels.shape[-1] not in _MODES
            image = Image.fromarray(pixels.transpose(1, 2, 0) if is_first else pixels)
        elif isinstance(source, Path):
            with Image.open(source) as stored:
                image = ImageOps.exif_transpose(stored)
        else:
            image = source
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert(mode)
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read it as a picture: {cause}") from error
