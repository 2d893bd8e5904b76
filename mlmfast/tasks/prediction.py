"""`mlmfast.predict`: a task model's answers, as dictionaries or as a file."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from scipy.special import expit, softmax

from mlmfast.data.files import check_output, list_files, whole_file
from mlmfast.data.labelled import Record, read_records
from mlmfast.data.tables import as_number, inert
from mlmfast.errors import UsageError
from mlmfast.models.loading.checkpoints import load_config
from mlmfast.settings import PathLike, Paths, PredictSettings, Task
from mlmfast.tasks.inference import stretches
from mlmfast.tasks.scores import Entity, entities
from mlmfast.tasks.task_model import TaskModel

Answer = dict[str, Any]
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None, ".json": None}
_ENTITY_COLUMNS = ["row", "text", "label", "start", "end", "score"]
_log = logging.getLogger("mlmfast")


def predict(model: PathLike, input: Paths, output: PathLike | None = None, **options: Any) -> list[Answer] | None:
    """As `mlmfast predict`, whose options it takes with underscores. Without `output`, returns the answers."""
    settings = PredictSettings(model=str(model), input=input, output=output, **options)
    if output is None:
        return list(answers(settings))
    path = Path(output)
    check_output(path, list_files(input), settings.model)
    if path.suffix.lower() not in _SEPARATORS:
        raise UsageError(f"--output {path} must end in .jsonl, .csv or .tsv")
    with whole_file(path, "w", encoding="utf-8", newline="") as file:
        write(file, answers(settings), _SEPARATORS[path.suffix.lower()])
    _log.info("Wrote %s", path)
    return None


def answers(settings: PredictSettings) -> Iterator[Answer]:
    files, done = list_files(settings.input), 0
    learner = TaskModel.load(settings, load_config(settings.model))
    source = read_records(files, settings, learner.task, labelled=False)
    for records in stretches((record.spelled_for(learner.framer.backend) for record in source), 1024):
        logits = [own.astype(np.float64) for own in learner.logits(learner.examples(records))]
        if learner.task is Task.TAG:
            for record, rows, words in zip(records, logits, learner.words(records), strict=True):
                probabilities = softmax(rows, 1) if len(rows) else rows
                yield _identity(record) | _tagged(learner, record.text, words.spans, probabilities)
        else:
            yield from (_labelled(learner, record, rows[0]) for record, rows in zip(records, logits, strict=True))
        done += len(records)
        _log.info("%s texts", f"{done:,}", extra={"activity": "Predicting"})
    if not done:
        raise UsageError(f"{files[0]}: holds no text")
    learner.cutter.report()


def _identity(record: Record) -> Answer:
    return {} if record.id is None else {"id": record.id}


def _labelled(learner: TaskModel, record: Record, logits: np.ndarray) -> Answer:
    answer = _identity(record) | {"text": record.text} | ({} if record.pair is None else {"pair": record.pair})
    if learner.task is Task.REGRESS:
        return answer | {"score": float(logits[0])}
    independent = learner.model.config.problem_type == "multi_label_classification"
    probabilities = dict(zip(learner.labels, (expit if independent else softmax)(logits).tolist(), strict=True))
    label = learner.labels[logits.argmax()]
    return answer | {"label": label, "score": probabilities[label], "probabilities": probabilities}


def _tagged(learner: TaskModel, text: str, spans: list[tuple[int, int]], probabilities: np.ndarray) -> Answer:
    """Under tags such as parts of speech, every word is an entity. A score is the mean over the entity's words."""
    tags, scores = [learner.labels[index] for index in probabilities.argmax(1)], probabilities.max(1)
    found = entities(tags) if learner.by_entity else [Entity(at, at + 1, tag) for at, tag in enumerate(tags)]
    described = []
    for first, after, label in found:
        start, end, score = spans[first][0], spans[after - 1][1], float(scores[first:after].mean())
        described.append({"text": text[start:end], "label": label, "start": start, "end": end, "score": score})
    return {"text": text, "words": [text[start:end] for start, end in spans], "tags": tags, "entities": described}


def write(file: IO[str], found: Iterable[Answer], separator: str | None) -> None:
    """JSON Lines, or a table with a row for each text; under tagging, for each entity."""
    if separator is None:
        file.writelines(f"{json.dumps(answer, ensure_ascii=False)}\n" for answer in found)
        return
    writer = csv.writer(file, delimiter=separator)
    for number, answer in enumerate(found, 1):
        if "entities" in answer:
            names, rows = _ENTITY_COLUMNS, [[number, *own.values()] for own in answer["entities"]]
        else:
            probabilities = {f"p({name})": own for name, own in answer.pop("probabilities", {}).items()}
            names, rows = [*answer, *probabilities], [[*answer.values(), *probabilities.values()]]
        if number == 1:
            writer.writerow(names)
        writer.writerows([_inert(name, cell) for name, cell in zip(names, row, strict=True)] for row in rows)


def _inert(column: str, cell: Any) -> Any:
    """A label such as -1 stays the number that it is."""
    if not isinstance(cell, str) or (column == "label" and as_number(cell) is not None):
        return cell
    return inert(cell)
