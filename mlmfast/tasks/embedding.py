"""`mlmfast embed`: from a file of texts to a file of vectors, in constant memory."""

import csv
import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mlmfast.data.files import check_output, format_of, list_files, whole_file
from mlmfast.data.labelled import Record, read_records
from mlmfast.data.tables import inert
from mlmfast.devices import dtype_of, resolve_device
from mlmfast.errors import UsageError
from mlmfast.settings import EmbedSettings, Format, ModelSettings
from mlmfast.tasks.encoder import Encoder
from mlmfast.tasks.inference import stretches

_FITTED_ROWS = 50_000
_DRAWN_ROWS, _NAMED_ROWS = 5000, 40
_BLOCK_ROWS = 4096
_log = logging.getLogger("mlmfast")


def encoder_for(settings: ModelSettings) -> Encoder:
    device = resolve_device(settings.device)
    dtype = dtype_of(settings.precision, device)
    return Encoder.from_pretrained(settings.model, device=device, dtype=dtype, max_length=settings.max_length)


class Written(NamedTuple):
    rows: int
    width: int
    id_table: Path | None  # where the input has ids


def embed_file(settings: EmbedSettings) -> Written:
    files, output = list_files(settings.input), Path(settings.output)
    plot = None if settings.plot is None else Path(settings.plot)
    check_output(output, files, settings.model)
    id_table = _id_table(output, files, settings)
    if plot is not None:
        check_output(plot, files, settings.model, "--plot")
        if plot.resolve() == output.resolve() or find_spec("matplotlib") is None:
            raise UsageError("--plot needs matplotlib, and a name other than --output's")
    layers, encoder = _layers(settings.layers), encoder_for(settings)
    width = encoder._width(layers, settings.combine)
    source = read_records(files, settings, None, labelled=False)
    first = list(islice(source, _NAMED_ROWS + 1))
    if not first:
        raise UsageError(f"{files[0]}: holds no text")
    records: Iterable[Record] = (record.spelled_for(encoder._framer.backend) for record in chain(first, source))

    with ExitStack() as stack:
        if id_table is not None:
            records = _noting_ids(records, stack.enter_context(whole_file(id_table, "w", encoding="utf-8", newline="")))
        blocks = _blocks(encoder, records, settings, layers)
        file = stack.enter_context(whole_file(output))
        if settings.dimensions is None and plot is None:
            return Written(_write(file, _counted(blocks), width), width, id_table)
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=output.parent))
        for block in _counted(blocks):
            scratch.write(block.tobytes())
        scratch.flush()
        vectors = np.memmap(scratch, np.float32, "r").reshape(-1, width)
        parts: Iterable[np.ndarray] = (vectors[at : at + _BLOCK_ROWS] for at in range(0, len(vectors), _BLOCK_ROWS))
        if settings.dimensions is not None:
            parts = map(_fitted(vectors, settings.dimensions, "--dimensions").transform, parts)
        width = settings.dimensions or width
        rows = _write(file, parts, width)
        if plot is not None:
            _draw(stack.enter_context(whole_file(plot)), plot.suffix[1:] or "png", vectors, first)
        return Written(rows, width, id_table)


def _id_table(output: Path, files: list[Path], settings: EmbedSettings) -> Path | None:
    """A .npy file holds numbers alone, so ids go into a file beside it."""
    path = output.with_name(output.name.removesuffix(".npy") + ".ids.csv")
    if format_of(files[0], settings.format) is Format.FASTA:
        check_output(path, files, settings.model, "the table of ids")
        return path
    if path.exists():
        _log.warning("%s is from another input, and does not name the rows of %s", path, output)
    return None


def _layers(text: str) -> list[int]:
    try:
        return [int(own) for own in text.split(",")]
    except ValueError:
        raise UsageError(f"--layers is {text!r}, but must be numbers and commas, such as -4,-3,-2,-1") from None


def _noting_ids(records: Iterable[Record], file: IO[str]) -> Iterator[Record]:
    """Writes each record's id as the record passes."""
    writer = csv.writer(file)
    writer.writerow(["id"])
    for record in records:
        writer.writerow([inert(record.id or "")])
        yield record


def _blocks(
    encoder: Encoder, records: Iterable[Record], settings: EmbedSettings, layers: list[int]
) -> Iterator[np.ndarray]:
    if settings.word is not None:
        return _word_blocks(encoder, records, settings, layers)
    texts = (record.text for record in records)
    return encoder._embed_blocks(
        texts, settings.pooling, layers, settings.combine, settings.normalize, prefix=settings.prefix
    )


def _word_blocks(
    encoder: Encoder, records: Iterable[Record], settings: EmbedSettings, layers: list[int]
) -> Iterator[np.ndarray]:
    wanted, prefix = (settings.word or "").casefold(), settings.prefix or ""
    for stretch in stretches(records, 256):
        vectors = []
        found = encoder.embed_words([prefix + own.text for own in stretch], layers=layers, combine=settings.combine)
        for record, words in zip(stretch, found, strict=True):
            matches = [own.vector for own in words if own.text.casefold() == wanted and own.start >= len(prefix)]
            if not matches:
                raise UsageError(f"{record.place}: the text does not hold --word {settings.word!r}")
            vectors.append(matches[0] / np.linalg.norm(matches[0]) if settings.normalize else matches[0])
        yield np.stack(vectors)


def _counted(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    done = 0
    for block in blocks:
        done += len(block)
        _log.info("%s texts", f"{done:,}", extra={"activity": "Embedding"})
        yield block


def _write(file: IO[bytes], blocks: Iterable[np.ndarray], width: int) -> int:
    """Returns the number of rows. NumPy's header leaves room for that to grow, and is written again at the end."""

    def header(rows: int) -> None:
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    header(0)
    rows = sum(file.write(block.astype("<f4").tobytes()) for block in blocks) // (4 * width)
    header(rows)
    return rows


def _evenly(vectors: np.ndarray, most: int) -> np.ndarray:
    return np.array(vectors[:: -(-len(vectors) // most)])


def _fitted(vectors: np.ndarray, dimensions: int, option: str) -> Any:
    from sklearn.decomposition import PCA

    sample = _evenly(vectors, _FITTED_ROWS)
    if dimensions > min(sample.shape) or len(sample) < 2:
        raise UsageError(f"{option} cannot make {dimensions} dimensions of {len(sample)} texts × {sample.shape[1]}")
    return PCA(dimensions, svd_solver="full").fit(sample)


def _draw(file: IO[bytes], format: str, vectors: np.ndarray, first: list[Record]) -> None:
    """The first two principal components. A few points are named by their ids or texts."""
    from matplotlib.figure import Figure

    points = _fitted(vectors, 2, "--plot").transform(_evenly(vectors, _DRAWN_ROWS))
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=18 if len(first) <= _NAMED_ROWS else 5)
    lowest, gap = {True: -np.inf, False: -np.inf}, np.ptp(points[:, 1]) / 36  # Names on one side keep a line apart.
    for index in points[:, 1].argsort() if len(first) <= _NAMED_ROWS else []:
        (x, y), text = points[index], (first[index].id or first[index].text)[:60]
        on_right = bool(x > points[:, 0].mean())
        lowest[on_right] = max(y, lowest[on_right] + gap)
        align = "right" if on_right else "left"
        axes.text(x, lowest[on_right], f"  {text}  ", size=8, ha=align, va="center", parse_math=False)
    axes.set(xlabel="first principal component", ylabel="second principal component")
    axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(file, format=format, dpi=100)
    except ValueError as error:
        raise UsageError(f"--plot: {error}") from error
