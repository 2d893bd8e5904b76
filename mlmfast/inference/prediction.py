"""`mlmfast predict` and `rerank`: from texts to a task model's answers, as dictionaries or as a file."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from mlmfast.errors import UsageError
from mlmfast.inference.answers import Answer, answers, ranking
from mlmfast.inference.batching import checked_text
from mlmfast.inference.task_model import TaskModel
from mlmfast.readers.inert import inert, inert_label, printable_json
from mlmfast.readers.inputs import Input, files_among, list_inputs
from mlmfast.readers.own_answers import CONTEXT, ENTITY_COLUMNS
from mlmfast.readers.records import Record, check_ids_fit_a_table, read_records
from mlmfast.settings import Data, PathLike, PredictSettings, RerankSettings, Task
from mlmfast.writing import check_output, whole_file

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None, ".json": None}
_COLUMN_OF_EACH = {"probabilities": "p({})", "scores": "score({})"}
_log = logging.getLogger("mlmfast")


def predict(model: PathLike, input: Data, output: PathLike | None = None, **options: Any) -> list[Answer] | None:
    """As `mlmfast predict`, whose options it takes with underscores. Without `output`, returns the answers."""
    settings = PredictSettings(model=str(model), input=input, output=output, **options)
    inputs = list_inputs(input, "input", settings)
    if output is None:
        return list(predictions(inputs, settings))
    save(predictions(inputs, settings), inputs, settings)
    return None


def predictions(inputs: list[Input], settings: PredictSettings) -> Iterator[Answer]:
    learner = TaskModel.load(settings, settings.long_texts)
    yield from answers(learner, _records(inputs, settings, learner, learner.task))


def reranked(inputs: list[Input], settings: RerankSettings) -> Iterator[Answer]:
    query = checked_text(settings.query, "--query")
    learner = TaskModel.load(settings, settings.long_texts)
    yield from ranking(learner, query, _records(inputs, settings, learner, task=None), settings.top_k)


def _records(inputs: list[Input], settings: PredictSettings, learner: TaskModel, task: Task | None) -> Iterator[Record]:
    record = None
    for record in learner.readable(read_records(inputs, settings, task, known_tags=learner.labels)):
        yield record
    if record is None:
        raise UsageError(f"{inputs[0]}: holds no text")


def save(found: Iterator[Answer], inputs: list[Input], settings: PredictSettings) -> None:
    """The path is checked before the first answer is asked for."""
    path = Path(settings.output or "")
    check_output(path, files_among(inputs), settings.model)
    if path.suffix.lower() not in _SEPARATORS:
        raise UsageError(f"--output {path} must end in .jsonl, .csv or .tsv")
    if _SEPARATORS[path.suffix.lower()] is not None:
        check_ids_fit_a_table(inputs, settings, ".jsonl")
    with whole_file(path, "w", encoding="utf-8", newline="") as file:
        write(file, found, _SEPARATORS[path.suffix.lower()])
    _log.info("Wrote %s", path)


def write(file: IO[str], found: Iterable[Answer], separator: str | None) -> None:
    """JSON Lines, or a table with a row for each text; under tagging, for each entity."""
    if separator is None:
        file.writelines(f"{printable_json(json.dumps(answer, ensure_ascii=False))}\n" for answer in found)
        return
    writer = csv.writer(file, delimiter=separator)
    for number, answer in enumerate(found, 1):
        rows = _entity_rows(number, answer) if "entities" in answer else [_flattened(answer)]
        if number == 1:
            writer.writerow(rows[0])
        writer.writerows([_inert(name, cell) for name, cell in row.items()] for row in rows)


def _entity_rows(number: int, answer: Answer) -> list[Answer]:
    """The first has the whole text, so there is one even without an entity. A reader would shorten a \\r\\n."""
    source = {"row": number} | ({"id": answer["id"]} if "id" in answer else {})
    rows = [source | entity | {CONTEXT: ""} for entity in answer["entities"] or [dict.fromkeys(ENTITY_COLUMNS)]]
    rows[0][CONTEXT] = answer["text"].replace("\r", " ")
    return rows


def _flattened(answer: Answer) -> Answer:
    row: Answer = {}
    for field, value in answer.items():
        if field in _COLUMN_OF_EACH:
            row |= {_COLUMN_OF_EACH[field].format(label): number for label, number in value.items()}
        elif field == "labels" and value is not None:
            are_plain = not any(mark in label for label in answer["probabilities"] for mark in "|;,[")
            row[field] = "|".join(value) if are_plain else json.dumps(value, ensure_ascii=False)
        else:
            row[field] = value
    return row


def _inert(column: str, cell: Any) -> Any:
    """The ids have been checked."""
    if not isinstance(cell, str) or column == "id":
        return cell
    return inert_label(cell) if column in ("label", "labels") else inert(cell)
