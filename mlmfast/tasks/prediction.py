"""`mlmfast predict` and `rerank`: from files of texts to a task model's answers, as dictionaries or as a file."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from mlmfast.data.files import check_output, list_files, whole_file
from mlmfast.data.labelled import Record, read_records
from mlmfast.data.tables import inert, inert_name
from mlmfast.errors import UsageError
from mlmfast.settings import PathLike, Paths, PredictSettings, RerankSettings, Task
from mlmfast.tasks.answers import Answer, answers, ranking
from mlmfast.tasks.inference import checked_text
from mlmfast.tasks.task_model import TaskModel

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None, ".json": None}
_ENTITY_COLUMNS = ["text", "label", "start", "end", "score"]
_COLUMN_OF_EACH = {"probabilities": "p({})", "scores": "score({})"}
_log = logging.getLogger("mlmfast")


def predict(model: PathLike, input: Paths, output: PathLike | None = None, **options: Any) -> list[Answer] | None:
    """As `mlmfast predict`, whose options it takes with underscores. Without `output`, returns the answers."""
    settings = PredictSettings(model=str(model), input=input, output=output, **options)
    if output is None:
        return list(predictions(settings))
    save(predictions(settings), Path(output), settings)
    return None


def predictions(settings: PredictSettings) -> Iterator[Answer]:
    files, learner = list_files(settings.input), TaskModel.load(settings)
    yield from answers(learner, _records(files, settings, learner, learner.task))


def reranked(settings: RerankSettings) -> Iterator[Answer]:
    files, query = list_files(settings.input), checked_text(settings.query, "--query")
    learner = TaskModel.load(settings)
    yield from ranking(learner, query, _records(files, settings, learner, task=None), settings.top_k)


def _records(files: list[Path], settings: PredictSettings, learner: TaskModel, task: Task | None) -> Iterator[Record]:
    record = None
    for record in read_records(files, settings, task, labelled=False):
        yield record.spelled_for(learner.framer.backend)
    if record is None:
        raise UsageError(f"{files[0]}: holds no text")


def save(found: Iterator[Answer], path: Path, settings: PredictSettings) -> None:
    """The path is checked before the first answer is asked for."""
    check_output(path, list_files(settings.input), settings.model)
    if path.suffix.lower() not in _SEPARATORS:
        raise UsageError(f"--output {path} must end in .jsonl, .csv or .tsv")
    with whole_file(path, "w", encoding="utf-8", newline="") as file:
        write(file, found, _SEPARATORS[path.suffix.lower()])
    _log.info("Wrote %s", path)


def write(file: IO[str], found: Iterable[Answer], separator: str | None) -> None:
    """JSON Lines, or a table with a row for each text; under tagging, for each entity."""
    if separator is None:
        file.writelines(f"{json.dumps(answer, ensure_ascii=False)}\n" for answer in found)
        return
    writer = csv.writer(file, delimiter=separator)
    for number, answer in enumerate(found, 1):
        if "entities" in answer:
            source = {"row": number} | ({"id": answer["id"]} if "id" in answer else {})
            names, rows = [*source, *_ENTITY_COLUMNS], [source | entity for entity in answer["entities"]]
        else:
            row = _flattened(answer)
            names, rows = list(row), [row]
        if number == 1:
            writer.writerow(names)
        writer.writerows([_inert(name, row[name]) for name in names] for row in rows)


def _flattened(answer: Answer) -> Answer:
    row: Answer = {}
    for field, value in answer.items():
        if field in _COLUMN_OF_EACH:
            row |= {_COLUMN_OF_EACH[field].format(label): number for label, number in value.items()}
        else:
            row[field] = value
    return row


def _inert(column: str, cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return inert_name(cell) if column in ("label", "id") else inert(cell)
