"""An eager search over a model that is fitted by iteration. Each fit starts from the last."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array

from jaxloo._contract.model import Model
from jaxloo._core.tree import stacked, static
from jaxloo._linalg.arithmetic import masked
from jaxloo._tuning.surface import Derivatives, MeanScore

_REACH = 1.5  # in log λ: scores this near to a point show its slope and curvature well enough
_STRIDE = -0.6  # in log λ, to another score where too few are near
_RESOLUTION = 0.1  # a shorter step is within such a parabola's error, and gains about 1e-4 of the score or less


@dataclasses.dataclass(unsafe_hash=True)
class Memory:
    """Nothing that is compiled reads it, so all compare equal."""

    model: Model = dataclasses.field(compare=False)  # near the last point
    seen: dict[bytes, tuple[Array, Array | None]] = dataclasses.field(compare=False, default_factory=dict)
    working: dict[bytes, MeanScore] = dataclasses.field(compare=False, default_factory=dict)  # the latest one


class Continued(MeanScore):
    memory: Memory = static()

    def near(self, x: Array) -> MeanScore:
        self.memory.model = self.memory.model.near(x)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(MeanScore)}  # type: ignore[arg-type]
        return MeanScore(**{**fields, "smoother": self.memory.model})

    def exact(self, points: Array) -> tuple[Array, Array | None]:
        seen = self.memory.seen
        for x in points[::-1]:  # a scan then starts at its largest λ, where a fit is easiest
            if x.tobytes() not in seen:
                seen[x.tobytes()] = jax.tree.map(lambda a: a[0], self.near(x).exact(x[None]))
        return stacked([seen[x.tobytes()] for x in points])

    def working(self, x: Array) -> MeanScore | None:
        if not (self.expensive and self.is_reml and len(x) > 1):
            return None
        if self.memory.working and self.smoother.family is None:  # a quadratic's working score is itself
            return next(iter(self.memory.working.values()))
        if x.tobytes() not in self.memory.working and (rough := (near := self.near(x)).smoother.rough_model(x)):
            self.memory.working = {x.tobytes(): near.replace(smoother=rough)}
        return self.memory.working.get(x.tobytes())

    def scan_axes(self, x: Array, grids: Array) -> Array:
        return (self.working(x) or self.near(x)).scan_axes(x, grids)

    def derivatives(self, x: Array) -> Derivatives:
        if self.expensive and len(x) == 1:
            return self._from_neighbours(x)
        return super().derivatives(x) if self.by_differences else self.near(x).derivatives(x)

    def _from_neighbours(self, x: Array) -> Derivatives:
        """Those of the parabola through x and the two nearest points that were scored, to spare two more scores."""
        value, known = self.mean(x[None])[0], np.frombuffer(b"".join(self.memory.seen), x.dtype)
        distances = abs(known - x)
        near = [point for distance, point in sorted(zip(distances, known, strict=True)) if 0 < distance <= _REACH][:2]
        first = near[0] if near else x[0] + _STRIDE
        if len(near) < 2:  # downhill, where the search is about to go
            stride = math.copysign(_STRIDE, first - x[0])
            near = [first, first + stride if self.mean(first[None, None])[0] < value else x[0] - stride]
        steps = np.array(near) - x[0]
        secants = (self.mean(np.array(near)[:, None]) - value) / steps  # type: ignore[arg-type]
        curvature = 2 * (secants[1] - secants[0]) / (steps[1] - steps[0])
        slope = secants[0] - curvature * steps[0] / 2
        return Derivatives(value, masked(slope, abs(slope) > _RESOLUTION * curvature)[None], curvature[None, None])
