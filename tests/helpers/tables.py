"""Tables, files and labelled rows for the tests of readers and commands."""

import csv
import io

import pyarrow as pa
from pyarrow import parquet

from mlmfast.labels.classes import class_names
from mlmfast.labels.labelled import read_labelled
from mlmfast.readers.inputs import list_inputs
from mlmfast.settings import LabelOptions, Task

ROWS = [('She said "hi", twice', "pos"), ("Ação; 值", "neg"), ("two\nlines here", "pos"), ("plain words", "neg")]


def table(rows=ROWS, header=("text", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return buffer.getvalue()


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def as_parquet(**columns):
    buffer = io.BytesIO()
    parquet.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def read(data, task="classify", known=(), **options):
    return read_labelled(list_inputs(data, "data", LabelOptions()), LabelOptions(**options), Task(task), known)


def labels_of(data, task="classify", **options):
    return [record.label for record in read(data, task, **options).records]


def classes_of(data, task="classify", **options):
    return class_names(read(data, task, **options), Task(task))
