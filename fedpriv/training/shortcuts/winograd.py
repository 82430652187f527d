"""A 3 × 3 convolution by Winograd's F(4 × 4, 3 × 3), with a quarter of the multiplications.

Each 6 × 6 window d of an image gives a 4 × 4 tile of the output, A [(G g Gᵀ) ⊙ (B d Bᵀ)] Aᵀ for a
filter g. Over all tiles and channels, ⊙ is 36 matrix products. All this is made of torch's own
operations, so autograd derives a backward pass that saves as much.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_TILE, _WINDOW = 4, 6  # the sides of an output tile, and of the inputs that it needs
_POINTS = [0, 2 / 3, -2 / 3, 3 / 2, -3 / 2]  # of interpolation; infinity is the sixth

# What `pays` counts, in multiplications that take as long. They are fitted to timings with AVX2.
_INPUT_COST, _OUTPUT_COST = 2600, 1150  # of transforming one channel of one tile
_FILTER_COST = 1100  # of transforming one filter for one channel


def _powers(count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial with so many coefficients at the points."""
    finite = np.vander(_POINTS, count, increasing=True)
    return torch.from_numpy(np.vstack([finite, np.eye(count)[-1]]))


_A, _G, _B = (
    matrix.float().contiguous()
    for matrix in (_powers(_TILE).T, _powers(3), _powers(_WINDOW).inverse().T)
)


def pays(images: Tensor, filters: Tensor, padding: tuple[int, int]) -> bool:
    """Say whether `convolve` should beat conv2d by a fifth, going by the shapes."""
    # Wider vectors speed up conv2d, but not the transforms, which wait for memory.
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return False
    count, (outputs, channels, _, _) = len(images), filters.shape
    height, width = _output_size(images, padding)
    tiles = count * math.ceil(height / _TILE) * math.ceil(width / _TILE)
    for_tile = _INPUT_COST * channels + _WINDOW**2 * channels * outputs + _OUTPUT_COST * outputs
    cost = tiles * for_tile + _FILTER_COST * channels * outputs
    return min(height, width) > 0 and 1.2 * cost < count * height * width * filters.numel()


def convolve(
    images: Tensor, filters: Tensor, bias: Tensor | None, padding: tuple[int, int]
) -> Tensor:
    """Return conv2d's result for stride 1, in the channels-last layout."""
    (count, channels, _, _), outputs = images.shape, len(filters)
    (height, width), (above, left) = _output_size(images, padding), padding
    rows, columns = math.ceil(height / _TILE), math.ceil(width / _TILE)
    margins = (left, left + columns * _TILE - width, above, above + rows * _TILE - height)
    if any(margins):
        images = functional.pad(images, margins)
    pixels = images.permute(2, 3, 0, 1).reshape(-1, count * channels)
    windows = pixels.index_select(0, _window_pixels(rows, columns))
    products = torch.bmm(
        _transform(_B, windows).view(_WINDOW**2, -1, channels),
        _transform(_G, filters.permute(2, 3, 1, 0)).view(_WINDOW**2, channels, outputs),
    )
    tiles = _transform(_A, products).view(_TILE, _TILE, rows, columns, count, outputs)
    result = tiles.permute(4, 2, 0, 3, 1, 5).reshape(count, rows * _TILE, columns * _TILE, outputs)
    if result.shape[1:3] != (height, width):
        result = result[:, :height, :width]
    result = result.permute(0, 3, 1, 2)
    return result.clone() if bias is None else result + bias[:, None, None]


def _transform(matrix: Tensor, squares: Tensor) -> Tensor:
    """Return M x Mᵀ for many squares x, whose row and column vary slowest in `squares`."""
    after, before = matrix.shape
    halfway = (matrix @ squares.reshape(before, -1)).view(after, before, -1)
    return torch.bmm(matrix.expand(after, -1, -1), halfway)


def _output_size(images: Tensor, padding: tuple[int, int]) -> tuple[int, int]:
    return images.shape[2] + 2 * padding[0] - 2, images.shape[3] + 2 * padding[1] - 2


def _window_pixels(rows: int, columns: int) -> Tensor:
    """Return the flat positions [6, 6, rows, columns] of each window's pixels in an image."""
    positions = torch.arange((rows * _TILE + 2) * (columns * _TILE + 2)).view(rows * _TILE + 2, -1)
    windows = positions.unfold(0, _WINDOW, _TILE).unfold(1, _WINDOW, _TILE)
    return windows.permute(2, 3, 0, 1).flatten()
