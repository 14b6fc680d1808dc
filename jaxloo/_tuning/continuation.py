"""An eager search over a model that is fitted by iteration. Each fit starts from the last."""

import dataclasses

import jax
import numpy as np
from jax import Array

from jaxloo._contract.model import Model
from jaxloo._core.tree import stacked, static
from jaxloo._tuning.surface import Derivatives, MeanScore

_REACH = 1.5  # in log λ: scores this near to a point show its slope and curvature well enough
_STRIDE = 0.6  # in log λ, to another score where too few are near
_RESOLUTION = 0.05  # of such a search; a score this far from its minimum is within about 1e-5 of it


@dataclasses.dataclass(unsafe_hash=True)
class Memory:
    """Nothing that is compiled reads it, so all compare equal."""

    model: Model = dataclasses.field(compare=False)  # near the last point
    seen: dict[bytes, tuple[Array, Array | None]] = dataclasses.field(compare=False, default_factory=dict)


class Continued(MeanScore):
    memory: Memory = static()

    def near(self, x: Array) -> MeanScore:
        self.memory.model = self.memory.model.near(x)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(MeanScore)}  # type: ignore[arg-type]
        return MeanScore(**{**fields, "smoother": self.memory.model})

    @property
    def by_neighbours(self) -> bool:
        """Whether scores are too expensive to spend two more on each derivative."""
        return self.expensive and self.smoother.penalty_count == 1

    @property
    def resolution(self) -> float:
        return _RESOLUTION if self.by_neighbours else super().resolution

    def exact(self, points: Array) -> tuple[Array, Array | None]:
        seen = self.memory.seen
        for x in points[::-1]:  # a scan then starts at its largest λ, where a fit is easiest
            if x.tobytes() not in seen:
                seen[x.tobytes()] = jax.tree.map(lambda a: a[0], self.near(x).exact(x[None]))
        return stacked([seen[x.tobytes()] for x in points])

    def scan_axes(self, x: Array, grids: Array) -> Array:
        return self.near(x).scan_axes(x, grids)

    def derivatives(self, x: Array) -> Derivatives:
        if self.by_neighbours:
            return self._from_neighbours(x)
        return super().derivatives(x) if self.by_differences else self.near(x).derivatives(x)

    def _from_neighbours(self, x: Array) -> Derivatives:
        """Those of the parabola through x and the two nearest points that have been scored."""
        value = self.mean(x[None])[0]
        offsets = [np.frombuffer(point, x.dtype)[0] - x[0] for point in self.memory.seen]
        near = sorted((offset for offset in offsets if 0 < abs(offset) <= _REACH), key=abs)[:2] or [_STRIDE]
        points = [np.frombuffer(point, x.dtype) for point in self.memory.seen]
        chosen = [points[offsets.index(offset)] if offset in offsets else x + offset for offset in near]
        if len(chosen) == 1:  # downhill, where the search is about to go
            side = np.sign(near[0])
            falls = self.mean(chosen[0][None])[0] < value
            chosen.append(chosen[0] + side * _STRIDE if falls else x - side * _STRIDE)
        steps = np.ravel(chosen) - x[0]
        secants = (self.mean(np.stack(chosen)) - value) / steps
        curvature = 2 * (secants[1] - secants[0]) / (steps[1] - steps[0])
        return Derivatives(value, (secants[0] - curvature * steps[0] / 2)[None], curvature[None, None])
