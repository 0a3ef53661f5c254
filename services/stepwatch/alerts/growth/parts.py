"""Splits a curve into a steady rise, a filling cache and sudden changes of level."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from stepwatch.alerts.findings import Floats

# What a part has to add, as twice the log of a likelihood ratio. There are many jumps to pick from.
_COST_OF_LINE, _COST_OF_CACHE, _COST_OF_JUMP = 3.0, 9.0, 11.0
# Time constants of a cache, as shares of the time since it began to fill, or since the curve began.
_FILL_TIMES = np.geomspace(0.04, 1.7, 12)
_MOST_JUMPS = 7
_JUMPS_A_BUCKET = 4
_MOST_ECHO = 0.9


@dataclass(frozen=True, slots=True)
class Parts:
    """The steady rise with its standard error, and each jump as its place and its height."""

    bytes_per_bucket: float
    error: float
    jumps: list[tuple[float, float]]
    has_cache: bool


class _Model(NamedTuple):
    """Rows of the three tables of shapes."""

    line: int | None = None
    cache: int | None = None
    jumps: tuple[int, ...] = ()


def split(sizes: Floats, latest_onset: float, least_noise: float) -> Parts:
    """Takes evenly spaced sizes. The rise is always fitted, and the other parts if they show."""
    fitter = _Fitter(sizes, latest_onset, least_noise)
    return fitter.measure(min(fitter.propose(), key=lambda scored: scored[0])[1])


class _Fitter:
    def __init__(self, sizes: Floats, latest_onset: float, least_noise: float) -> None:
        lines, self._caches, self._jumps = _build_shapes(len(sizes))
        self._lines = lines[: max(1, int(latest_onset) + 1)]
        self._sizes = sizes - sizes.mean()
        self._floor = len(sizes) * least_noise**2
        self._bases = {_Model(): np.full((1, len(sizes)), len(sizes) ** -0.5)}

    def propose(self) -> Iterator[tuple[float, _Model]]:
        """A line hides the jumps that it runs through, so each start gathers jumps of its own."""
        for model in (_Model(), _Model(line=0), _Model(cache=0), _Model(line=0, cache=0)):
            best, idle = math.inf, 0
            while True:
                model = self._refit(model)
                score = self._score(model)
                yield score, model
                best, idle = (score, 0) if score < best else (best, idle + 1)
                full = len(model.jumps) >= min(_MOST_JUMPS, len(self._sizes) // 4)
                if full or idle == (3 if model.line is model.cache is None else 2):
                    break
                jump = self._choose(self._jumps, model, may_fall=True)
                model = model._replace(jumps=(*model.jumps, jump))

    def measure(self, model: _Model) -> Parts:
        count = len(self._sizes)
        model = self._refit(model._replace(line=0))
        rows = [np.ones(count), *self._jumps[list(model.jumps)], self._lines[model.line or 0]]
        line = len(rows) - 1
        if model.cache is not None:
            # Its neighbour stands for the doubt about how fast it fills.
            neighbour = model.cache + (-1 if model.cache % len(_FILL_TIMES) else 1)
            rows += [self._caches[model.cache], self._caches[neighbour]]
        # A fit takes some of the echo out of what it leaves.
        echo = min(self._measure_left(model)[1] + len(rows) / count, _MOST_ECHO)
        design, sizes = _whiten(np.array(rows), echo).T, _whiten(self._sizes, echo)
        inverse = np.linalg.pinv(design)
        weights = inverse @ sizes
        residuals = sizes - design @ weights
        variance = (residuals @ residuals + self._floor) / max(count - len(rows) - 1, 2)
        edges = [index / _JUMPS_A_BUCKET + 0.5 for index in model.jumps]
        return Parts(
            bytes_per_bucket=float(weights[line]),
            error=math.sqrt(variance * float(inverse[line] @ inverse[line])),
            jumps=sorted(zip(edges, weights[1:line].tolist(), strict=True)),
            has_cache=model.cache is not None,
        )

    def _score(self, model: _Model) -> float:
        left, echo = self._measure_left(model)
        return (
            (len(self._sizes) - 2) * math.log(left * (1 - echo * echo))
            + _COST_OF_LINE * (model.line is not None)
            + _COST_OF_CACHE * (model.cache is not None)
            + _COST_OF_JUMP * len(model.jumps)
        )

    def _measure_left(self, model: _Model) -> tuple[float, float]:
        """The squared error, and how much of its error a bucket passes on to the next."""
        basis = self._find_basis(model)
        residuals = self._sizes - (basis @ self._sizes) @ basis
        left = float(residuals @ residuals) + self._floor
        return left, min(max(float(residuals[1:] @ residuals[:-1]) / left, 0), _MOST_ECHO)

    def _refit(self, model: _Model) -> _Model:
        if model.cache is not None:
            model = model._replace(cache=self._choose(self._caches, model._replace(cache=None)))
        if model.line is not None:
            model = model._replace(line=self._choose(self._lines, model._replace(line=None)))
        return model

    def _choose(self, shapes: Floats, model: _Model, may_fall: bool = False) -> int:
        """The shape that explains most of what the model leaves."""
        basis = self._find_basis(model)
        residuals = self._sizes - (basis @ self._sizes) @ basis
        shared = basis @ shapes.T
        lengths = np.einsum("ij,ij->i", shapes, shapes) * (1 + 1e-9)
        lengths -= np.einsum("ji,ji->i", shared, shared)
        matches = shapes @ residuals
        return int((matches * (matches if may_fall else np.abs(matches)) / lengths).argmax())

    def _find_basis(self, model: _Model) -> Floats:
        """Orthonormal rows that span the model's shapes. Each is built on a smaller model's."""
        if model not in self._bases:
            if model.line is not None:
                smaller, shape = model._replace(line=None), self._lines[model.line]
            elif model.cache is not None:
                smaller, shape = model._replace(cache=None), self._caches[model.cache]
            else:
                smaller, shape = _Model(jumps=model.jumps[:-1]), self._jumps[model.jumps[-1]]
            basis = self._find_basis(smaller)
            new = shape - (basis @ shape) @ basis
            self._bases[model] = np.concatenate((basis, [new / (math.sqrt(new @ new) + 1e-9)]))
        return self._bases[model]


def _whiten(rows: Floats, echo: float) -> Floats:
    white = rows.copy()
    white[..., 1:] -= echo * rows[..., :-1]
    white[..., 0] *= math.sqrt(1 - echo * echo)
    return white


@cache
def _build_shapes(count: int) -> tuple[Floats, Floats, Floats]:
    """Lines by onset, caches by onset and then fill time, and jumps by place."""
    buckets = np.arange(float(count))
    lines = np.maximum(buckets - buckets[:-3, None], 0)
    progress = lines[: int(0.8 * count) : 2]
    progress = progress / progress[:, -1:]
    caches = (1 - np.exp(-progress[:, None] / _FILL_TIMES[:, None])).reshape(-1, count)
    edges = np.arange(0, count - 1, 1 / _JUMPS_A_BUCKET)
    return lines, caches, np.clip(buckets - edges[:, None], 0, 1)
