"""Whether two thumbnails show one picture, whatever its size, brightness and framing."""

from typing import NamedTuple

import numpy as np

SIDE = 64  # Of a grey thumbnail.
COLOUR_SIDE = 16

_MARGIN = 0.12  # The share of each edge that is not compared, as a copy may have lost it.
_MOST_SHIFT = 0.16  # How far an edge may move, as a share of the side.
_WHOLE = np.array([[0, 1], [0, 1]], np.float32)  # A frame: its top and bottom, left and right.
_LEAST_COLOUR = _LEAST_DETAIL = 0.9
_MISMATCH_PER_PATTERN = 0.01
_FINE_BLUR, _LOCAL_BLUR = 0.7 / SIDE, 2 / SIDE


class Thumbnails(NamedTuple):
    """Stretched to squares, in uint8."""

    grey: np.ndarray  # (N, SIDE, SIDE)
    colour: np.ndarray  # (N, 3, COLOUR_SIDE, COLOUR_SIDE)

    def take(self, rows: np.ndarray) -> "Thumbnails":
        return Thumbnails(self.grey[rows], self.colour[rows])


class _Level(NamedTuple):
    points: int  # Along each side.
    blur: float  # As a share of the side.
    steps: int
    least: float  # Pairs that correlate less after these steps are given up.


_LEVELS = (_Level(12, 0.06, 3, 0.85), _Level(20, 0.03, 3, 0.85), _Level(32, 0.015, 2, 0.8))


def outlines(thumbnails: Thumbnails) -> np.ndarray:
    """Vectors of coarse colours, which editing an image hardly moves."""
    return _standardised(_sampled(thumbnails.colour, _WHOLE, points=8, blur=0.06))


def likeness(first: Thumbnails, second: Thumbnails) -> np.ndarray:
    """The correlation of each pair's fine detail, once aligned; 0 if they are not copies.

    Two photos of one thing share its outline, but only copies share its detail.
    """
    result = np.zeros(len(first.grey))
    left = np.arange(len(result))
    fixed, moving = first.grey.astype(np.float32), second.grey.astype(np.float32)
    frames = np.tile(_WHOLE, (len(left), 1, 1))  # Where the first's edges lie in the second.
    for level in _LEVELS:
        target = _sampled(fixed, _WHOLE, level.points, level.blur)
        for _ in range(level.steps):
            frames = _improved(frames, target, _sampled(moving, frames, level.points, level.blur))
        found = _sampled(moving, frames, level.points, level.blur)
        kept = _correlation(target, found) >= level.least
        left, fixed, moving, frames = left[kept], fixed[kept], moving[kept], frames[kept]
        if not len(left):
            return result
    colours = _correlation(
        _sampled(first.colour[left], _WHOLE, COLOUR_SIDE, 1 / COLOUR_SIDE),
        _sampled(second.colour[left], frames[:, None], COLOUR_SIDE, 1 / COLOUR_SIDE),
    )
    detail = _detail(fixed, _WHOLE)
    details = _correlation(detail, _detail(moving, frames))
    # Plain pictures, such as two strokes of a pen, come close by chance.
    least = np.maximum(_LEAST_DETAIL, 1 - _MISMATCH_PER_PATTERN * _patterns(detail))
    result[left] = np.where((colours >= _LEAST_COLOUR) & (details >= least), details, 0)
    return result


def _grid(points: int) -> np.ndarray:
    return np.linspace(_MARGIN, 1 - _MARGIN, points, dtype=np.float32)


def _sampled(images: np.ndarray, frames: np.ndarray, points: int, blur: float) -> np.ndarray:
    """Blurred values on a grid inside each frame. The blur grows and shrinks with the frame."""
    side = images.shape[-1]
    starts, lengths = frames[..., :1], np.diff(frames)
    pixels = ((np.arange(side, dtype=np.float32) + 0.5) / side - starts) / lengths
    distances = (pixels[..., None, :] - _grid(points)[:, None]) / blur
    weights = np.exp(-0.5 * np.minimum(distances**2, 60))  # Smaller floats are slow.
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights[..., 0, :, :] @ images @ weights[..., 1, :, :].mT


def _detail(images: np.ndarray, frames: np.ndarray) -> np.ndarray:
    points = 3 * SIDE // 4
    fine = _sampled(images, frames, points, _FINE_BLUR)
    return fine - _sampled(images, frames, points, _LOCAL_BLUR)


def _patterns(images: np.ndarray) -> np.ndarray:
    """The effective rank of each image: about 2 for a corner, and 8 for a photo."""
    gram = images @ images.mT
    return np.linalg.trace(gram) ** 2 / (np.sum(gram**2, axis=(1, 2)) + 1e-12)


def _improved(frames: np.ndarray, target: np.ndarray, found: np.ndarray) -> np.ndarray:
    """One Gauss-Newton step on the four edges (Lucas and Kanade, 1981), with a free contrast."""
    grid = _grid(target.shape[-1])
    target, found = (_standardised(values).reshape(values.shape) for values in (target, found))
    down, across = np.gradient((target + found) / 2, float(grid[1] - grid[0]), axis=(1, 2))
    rows = grid[:, None]
    effects = [down * (1 - rows), down * rows, across * (1 - grid), across * grid, found]
    jacobian = np.stack(effects, axis=1).reshape(len(frames), len(effects), -1)
    jacobian -= jacobian.mean(axis=-1, keepdims=True)
    curvature = jacobian @ jacobian.mT + 1e-3 * np.eye(len(effects), dtype=np.float32)
    step = np.linalg.solve(curvature, jacobian @ (target - found).reshape(len(frames), -1, 1))
    moved = frames + step[:, :4].reshape(frames.shape) * np.diff(frames)
    return moved.clip(_WHOLE - _MOST_SHIFT, _WHOLE + _MOST_SHIFT)


def _standardised(images: np.ndarray) -> np.ndarray:
    """Flat, with a mean of 0 and a length of 1; or near 0 for an image of one shade."""
    flat = images.reshape(len(images), -1)
    centred = flat - flat.mean(axis=1, keepdims=True)
    return centred / np.sqrt(np.vecdot(centred, centred) + 0.01 * flat.shape[1])[:, None]


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(_standardised(first), _standardised(second))
