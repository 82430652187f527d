"""A small response-surface design: which point to try next, and which to choose in the end.

A point counts steps from the start along each axis, on a logarithmic scale. The start is run
twice, which measures the noise between runs. Each axis is then tried on both sides, and followed
for as long as that clearly gains. Further trials go to the peak of a fitted quadratic, and to
repeats of whatever is still in doubt.
"""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from scipy import stats

from fedpriv.runs.config.settings import Settings
from fedpriv.sweeps.plan import Values
from fedpriv.sweeps.search.axes import axes_for, values_at
from fedpriv.sweeps.search.outcome import Found, Measure

Point = tuple[float, ...]

_FEWEST_TO_MEASURE_NOISE = 4  # trials; fewer cannot spare one for a repeat
_TYPICAL_NOISE = 0.01  # as a share of the score
_CONFIDENCE = 0.9  # one-sided, that a point is better than the one it replaces
_SURE = 0.99  # a gain that is less certain than this is worth a repeat
_SPARE_TRIALS = 3  # the start, its repeat, and one to follow or confirm a gain
_LONGEST_STRIDE = 2.0
_FARTHEST = 20.0  # steps from the start, which keeps every setting finite and above 0


def designed_search(settings: Settings, start: Values, trials: int, measure: Measure) -> Found:
    """Make exactly so many trials, along as many axes as they can try on both sides."""
    axes = axes_for(settings, start)[: max((trials - _SPARE_TRIALS) // 2, 1)]
    if not axes:
        return Found(start)
    design = Design(len(axes), trials)
    for _ in range(trials):
        point = design.next_point()
        design.add(point, measure(values_at(point, axes, start)))
    edges: dict[str, list[str]] = {}
    for axis, sign in design.open_sides():
        edges.setdefault(axes[axis].knob, []).append("higher" if sign > 0 else "lower")
    return Found(values_at(design.chosen(), axes, start), edges)


class Design:
    """The state of one search. Merits are higher for better runs, and -inf for diverged ones."""

    def __init__(self, axes: int, trials: int) -> None:
        self._trials = trials
        self.start: Point = (0.0,) * axes
        self._merits: dict[Point, list[float]] = {}  # in the order of their first trials

    def add(self, point: Point, merit: float) -> None:
        """Take in the result of a trial."""
        self._merits.setdefault(point, []).append(merit)

    def next_point(self) -> Point:
        """Return the point of the next trial."""
        made = sum(map(len, self._merits.values()))
        if made == 0:
            return self.start
        best = self.chosen()
        if self._mean(best) == -math.inf:  # all have diverged, so take much smaller steps
            return self._moved(min(self._merits), 0, -_LONGEST_STRIDE)
        can_repeat = self._trials >= _FEWEST_TO_MEASURE_NOISE
        if can_repeat and not self._repeats():
            return best
        if can_repeat and made == self._trials - 1 and (doubtful := self._in_doubt()):
            return doubtful
        for axis, sign in self.open_sides():
            stride = min(max(sign * best[axis], 1.0), _LONGEST_STRIDE)
            return self._moved(best, axis, sign * stride)
        if (peak := self._fitted_peak(best)) not in self._merits:
            return peak
        untried = (point for point in self._neighbours(best) if point not in self._merits)
        return self._in_doubt() or next(untried, None) or max(self._merits, key=self._hope)

    def chosen(self) -> Point:
        """Return the start, unless other points have each clearly beaten the best before them."""
        best = self.start
        for point in self._merits:
            if self._beats(point, best, _CONFIDENCE):
                best = point
        return best

    def open_sides(self) -> Iterator[tuple[int, int]]:
        """Yield each axis and direction in which no trial lies beyond the chosen point."""
        best = self.chosen()
        for axis in range(len(best)):
            for sign in (1, -1):
                is_bounded = self._moved(best, axis, sign) == best
                if not is_bounded and all(sign * (p[axis] - best[axis]) <= 0 for p in self._merits):
                    yield axis, sign

    def noise(self) -> float:
        """Return the standard deviation between runs of one point.

        Two runs may agree by luck, so a typical noise counts as one more measurement of it.
        """
        finite = self._finite().values()
        deviations = [merit - fmean(merits) for merits in finite for merit in merits]
        typical = _TYPICAL_NOISE * abs(max(map(fmean, finite), default=0.0))
        return math.hypot(typical, *deviations) / math.sqrt(self._repeats() + 1)

    def _finite(self) -> dict[Point, list[float]]:
        return {point: merits for point, merits in self._merits.items() if min(merits) > -math.inf}

    def _repeats(self) -> int:
        return sum(len(merits) - 1 for merits in self._finite().values())

    def _mean(self, point: Point) -> float:
        return fmean(self._merits[point])

    def _beats(self, point: Point, other: Point, confidence: float) -> bool:
        """Say whether a one-sided t-test finds that a point is better than another."""
        if self._mean(point) <= self._mean(other):
            return False
        if self._mean(other) == -math.inf:
            return True
        quantile = stats.t.ppf(confidence, self._repeats() + 1)
        error = self.noise() * math.hypot(*(len(self._merits[p]) ** -0.5 for p in (point, other)))
        return bool(self._mean(point) - self._mean(other) > quantile * error)

    def _in_doubt(self) -> Point | None:
        """Return a point that seems the best after a single trial, which may have been luck."""
        best, top = self.chosen(), max(self._merits, key=self._mean)
        if best != self.start and not self._beats(best, self.start, _SURE):
            top = best
        elif top == best:
            return None
        return top if len(self._merits[top]) == 1 else None

    def _hope(self, point: Point) -> float:
        """Return the best that a point may plausibly be."""
        return self._mean(point) + 2 * self.noise() / math.sqrt(len(self._merits[point]))

    def _fitted_peak(self, best: Point) -> Point:
        """Return the peak of a quadratic without cross terms, within a step of the best point."""
        near = [
            (offset, merit - self._mean(best))
            for point, merits in self._finite().items()
            if np.abs(offset := np.subtract(point, best)).max() <= _LONGEST_STRIDE
            for merit in merits
        ]
        offsets, gains = map(np.array, zip(*near, strict=True))
        terms = np.column_stack([np.ones(len(gains)), offsets, offsets**2])
        slopes, curvatures = np.split(np.linalg.lstsq(terms, gains)[0][1:], 2)
        peak, candidates = best, np.array([0.0, -0.5, 0.5, -1.0, 1.0])
        for axis, (slope, curvature) in enumerate(zip(slopes, curvatures, strict=True)):
            if len(set(offsets[:, axis])) >= 3:  # fewer levels leave the curve undetermined
                step = candidates[np.argmax(slope * candidates + curvature * candidates**2)]
                peak = self._moved(peak, axis, float(step))
        return peak

    def _neighbours(self, best: Point) -> Iterator[Point]:
        for step in (1.0, 0.5):
            for axis in range(len(best)):
                yield self._moved(best, axis, step)
                yield self._moved(best, axis, -step)

    def _moved(self, point: Point, axis: int, steps: float) -> Point:
        place = min(max(point[axis] + steps, -_FARTHEST), _FARTHEST)
        return (*point[:axis], place, *point[axis + 1 :])
