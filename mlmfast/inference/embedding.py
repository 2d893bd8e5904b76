"""`mlmfast embed`: from a file of texts to a file of vectors, in constant memory."""

import json
import logging
import tempfile
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlmfast.devices import dtype_of, inference_device, resolve_device
from mlmfast.errors import UsageError
from mlmfast.inference.batching import stretches
from mlmfast.inference.documents import check_room, passages, read_documents
from mlmfast.inference.encoder import Encoder
from mlmfast.inference.projection import MOST_NAMED_POINTS, PrincipalComponents, draw
from mlmfast.inference.side_files import PROJECTION, beside, outdated
from mlmfast.inference.vector_files import ID_COLUMNS, PASSAGE_COLUMNS, Block, VectorFile
from mlmfast.inference.vectors import VectorOptions
from mlmfast.models.loading.source import Checkpoint
from mlmfast.models.sentence_modules import search_prompts
from mlmfast.readers.folders import check_rereadable
from mlmfast.readers.inputs import Input, file_format, files_among, list_inputs
from mlmfast.readers.records import Record, check_id_fits_a_table, check_ids_fit_a_table, read_records
from mlmfast.readers.unknown import mostly_known
from mlmfast.settings import EmbedSettings, Format, ModelSettings, Precision
from mlmfast.writing import check_output, whole_file, writing_to

_BLOCK_ROWS = 4096
_log = logging.getLogger("mlmfast")


def encoder_for(settings: ModelSettings) -> Encoder:
    device = resolve_device(inference_device(settings.device, settings.precision is Precision.INT8))
    dtype = dtype_of(settings.precision, device)
    return Encoder.from_pretrained(
        settings.model, device=device, dtype=dtype, max_length=settings.max_length, revision=settings.revision
    )


class Written(NamedTuple):
    rows: int
    width: int
    id_table: Path | None  # where the input has ids and the output no room for them
    projection: Path | None  # where one was fitted


class _Outputs(NamedTuple):
    vectors: VectorFile
    projection: Path | None
    plot: Path | None
    outdated: list[Path]  # beside the output that is replaced


def embed_file(settings: EmbedSettings) -> Written:
    inputs, layers = list_inputs(settings.input, "input", settings), _layers(settings.layers)
    outputs, encoder = _checked_outputs(inputs, settings), encoder_for(settings)
    if settings.chunk_tokens is None:
        source = read_records(inputs, settings, None)
    else:
        source = passages(read_documents(inputs, settings), encoder._framer, settings.chunk_tokens)
    first = list(islice(source, MOST_NAMED_POINTS))
    if not first:
        raise UsageError(f"{inputs[0]}: holds no text")
    records = mostly_known((record.spelled_for(encoder._framer) for record in chain(first, source)), encoder._framer)
    blocks, width, prompt = _vectors(encoder, records, settings, layers)
    projection = None if settings.projection is None else PrincipalComponents.load(Path(settings.projection), width)

    with writing_to(outputs.vectors.path), ExitStack() as stack:
        if outputs.projection is not None or outputs.plot is not None:
            vectors, blocks = _held(stack, blocks, width, outputs.vectors.path.parent)
        if outputs.projection is not None and settings.dimensions is not None:
            projection = PrincipalComponents.fit(vectors, settings.dimensions, "--dimensions")
            projection.save(stack.enter_context(whole_file(outputs.projection)))
        if outputs.plot is not None:
            names = [record.id or record.text for record in first]
            draw(stack.enter_context(whole_file(outputs.plot)), outputs.plot.suffix[1:] or "png", vectors, names)
        if projection is not None:
            blocks, width = (Block(projection(whole), labels) for whole, labels in blocks), len(projection.components)
        rows = outputs.vectors.write(stack, blocks, width, _origin(settings, prompt, encoder._framer.max_length))
    for path in outputs.outdated:
        path.unlink(missing_ok=True)
    return Written(rows, width, outputs.vectors.id_table, outputs.projection)


def _checked_outputs(inputs: list[Input], settings: EmbedSettings) -> _Outputs:
    output, plot = Path(settings.output), None if settings.plot is None else Path(settings.plot)
    files = files_among(inputs)
    if settings.projection is not None:
        check_rereadable(Path(settings.projection))
        files.append(Path(settings.projection))
    check_output(output, files, settings.model)
    has_ids = settings.id_column is not None or file_format(inputs[0], settings) is Format.FASTA
    vectors = VectorFile(output, PASSAGE_COLUMNS if settings.chunk_tokens else ID_COLUMNS if has_ids else ())
    projection = beside(output, PROJECTION) if settings.dimensions else None
    side_files = {"the table of ids": vectors.id_table, "the origin": vectors.origin_file, "the projection": projection}
    for role, path in (side_files | {"--plot": plot}).items():
        if path is not None:
            check_output(path, files, settings.model, role)
    if plot is not None and (plot.resolve() == output.resolve() or find_spec("matplotlib") is None):
        raise UsageError("--plot needs matplotlib, and a name other than --output's")
    stale = outdated(output, [path for path in side_files.values() if path is not None], files)
    if vectors.id_table is not None:
        check_ids_fit_a_table(inputs, settings, ".parquet")
        for given in inputs if settings.chunk_tokens else ():
            check_id_fits_a_table(str(given), str(given), ".parquet")
    return _Outputs(vectors, projection, plot, stale)


def _origin(settings: EmbedSettings, prompt: str, max_length: int) -> dict[str, Any]:
    """What a query must be embedded with, to be compared with these vectors."""
    origin = {"model": settings.model, "revision": Checkpoint.of(settings).commit, "prompt": prompt}
    options = ("pooling", "layers", "combine", "normalize", "truncate_dim", "word", "long_texts", "chunk_tokens")
    is_projected = settings.dimensions is not None or settings.projection is not None
    return (
        origin
        | {name: getattr(settings, name) for name in options}
        | {"max_length": max_length, "projected": is_projected}
    )


def _layers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise UsageError(f"--layers is {text!r}, but must be numbers and commas, such as -4,-3,-2,-1") from None


def _vectors(
    encoder: Encoder, records: Iterable[Record], settings: EmbedSettings, layers: list[int]
) -> tuple[Iterator[Block], int, str]:
    """The blocks, of which none is computed yet, their width, and the prompt."""
    waiting: deque[Sequence[Any]] = deque()

    def noted() -> Iterator[Record]:
        for record in records:
            if record.id is not None:
                waiting.append([record.id] if record.span is None else [record.id, *record.span, record.text])
            yield record

    def with_ids(arrays: Iterable[np.ndarray]) -> Iterator[Block]:
        done = 0
        for vectors in arrays:
            done += len(vectors)
            _log.info("%s texts", f"{done:,}", extra={"activity": "Embedding"})
            yield Block(vectors, [waiting.popleft() for _ in vectors] if waiting else [])

    if settings.word is not None:
        width, prompt = encoder._layer_rows(layers, settings.combine).width, settings.prompt or ""
        return with_ids(_word_vectors(encoder, noted(), settings, layers, prompt)), width, prompt
    takes_document_prompt = settings.chunk_tokens is not None and (settings.prompt, settings.prompt_name) == (
        None,
        None,
    )
    options = VectorOptions(
        pooling=settings.pooling,
        layers=layers,
        combine=settings.combine,
        normalize=settings.normalize,
        prompt=search_prompts(encoder._defaults)[1] if takes_document_prompt else settings.prompt,
        prompt_name=settings.prompt_name,
        truncate_dim=settings.truncate_dim,
        long_texts=settings.long_texts,
    )
    embedder = encoder._embedder(options)
    if settings.chunk_tokens is not None:
        check_room(encoder._framer, embedder.prompt, settings.chunk_tokens)
    return with_ids(embedder.blocks(noted())), embedder.width, embedder.prompt


def _word_vectors(
    encoder: Encoder, records: Iterable[Record], settings: EmbedSettings, layers: list[int], prompt: str
) -> Iterator[np.ndarray]:
    wanted = _comparable(settings.word or "")
    for stretch in stretches(records, 256):
        vectors, texts = [], [prompt + record.text for record in stretch]
        for record, words in zip(
            stretch, encoder.embed_words(texts, layers=layers, combine=settings.combine), strict=True
        ):
            matches = [word.vector for word in words if _comparable(word.text) == wanted and word.start >= len(prompt)]
            if not matches:
                raise UsageError(f"{record.place}: the text does not hold --word {settings.word!r}")
            vectors.append(matches[0] / np.linalg.norm(matches[0]) if settings.normalize else matches[0])
        yield np.stack(vectors)


def _comparable(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold()


def _held(stack: ExitStack, blocks: Iterable[Block], width: int, folder: Path) -> tuple[np.ndarray, Iterator[Block]]:
    """All the vectors as one array on disk, and their blocks once more."""
    numbers, names = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2))  # noqa: SIM115
    for block in blocks:
        numbers.write(block.vectors.tobytes())
        names.writelines(f"{json.dumps(name)}\n".encode() for name in block.labels)
    numbers.flush()
    names.seek(0)
    vectors = np.memmap(numbers, np.float32, "r").reshape(-1, width)
    return vectors, (
        Block(vectors[first : first + _BLOCK_ROWS], [json.loads(line) for line in islice(names, _BLOCK_ROWS)])
        for first in range(0, len(vectors), _BLOCK_ROWS)
    )
