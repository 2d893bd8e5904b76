"""Principal components of vectors: fitted, saved, applied again and drawn. docs/formats.md describes the file."""

from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np

from mlmfast.errors import UsageError, first_line
from mlmfast.readers.inert import printable

FORMAT_VERSION = 1
MOST_NAMED_POINTS = 40
_FITTED_ROWS, _DRAWN_ROWS = 50_000, 5000


class PrincipalComponents(NamedTuple):
    mean: np.ndarray  # [width]
    components: np.ndarray  # [dimensions, width]

    @classmethod
    def fit(cls, vectors: np.ndarray, dimensions: int, option: str) -> Self:
        """Each component's sign is chosen so that its largest number is positive."""
        sample = _evenly(vectors, _FITTED_ROWS)
        if dimensions > min(sample.shape) or len(sample) < 2:
            raise UsageError(f"{option} cannot make {dimensions} dimensions of {len(sample)} texts × {sample.shape[1]}")
        mean = sample.mean(0)
        *_, directions = np.linalg.svd(sample - mean, full_matrices=False)
        components = directions[:dimensions]
        largest = components[np.arange(dimensions), np.abs(components).argmax(1)]
        return cls(mean, components * np.sign(largest)[:, None])

    @classmethod
    def load(cls, path: Path, width: int) -> Self:
        try:
            with np.load(path) as arrays:
                version = int(arrays["format_version"])
                parts = (arrays["mean"], arrays["components"]) if version == FORMAT_VERSION else None
        except Exception as error:  # Any other kind of file fails in a class of its own.
            raise UsageError(f"{path}: not a projection that --dimensions saved ({first_line(error)})") from error
        if parts is None:
            raise UsageError(f"{path}: its format is version {version}; upgrade mlmfast")
        mean, components = parts
        if mean.shape != (width,) or components.shape[1:] != (width,):
            raise UsageError(f"{path}: it projects vectors of {mean.size} numbers, but these have {width}")
        return cls(mean, components)

    def save(self, file: IO[bytes]) -> None:
        np.savez(file, format_version=FORMAT_VERSION, mean=self.mean, components=self.components)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - self.mean) @ self.components.T


def _evenly(vectors: np.ndarray, most: int) -> np.ndarray:
    return np.array(vectors[:: -(-len(vectors) // most)])


def draw(file: IO[bytes], format: str, vectors: np.ndarray, names: list[str]) -> None:
    """The first two principal components. If the points are few, each has its name."""
    from matplotlib.figure import Figure

    points, are_few = (
        PrincipalComponents.fit(vectors, 2, "--plot")(_evenly(vectors, _DRAWN_ROWS)),
        len(names) == len(vectors),
    )
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=18 if are_few else 5)
    lowest, gap = {True: -np.inf, False: -np.inf}, np.ptp(points[:, 1]) / 36  # Names on one side keep a line apart.
    for index in points[:, 1].argsort() if are_few else []:
        x, y = points[index]
        on_right = bool(x > points[:, 0].mean())
        lowest[on_right] = max(y, lowest[on_right] + gap)
        align = "right" if on_right else "left"
        name = printable(names[index][:60])
        axes.text(x, lowest[on_right], f"  {name}  ", size=8, ha=align, va="center", parse_math=False)
    axes.set(xlabel="first principal component", ylabel="second principal component")
    axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(file, format=format, dpi=100)
    except ValueError as error:
        raise UsageError(f"--plot: {error}") from error
