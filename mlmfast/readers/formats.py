"""A file's format, by its first bytes if it is binary, and otherwise by its name."""

import os
import zipfile
from pathlib import Path

from mlmfast.errors import UsageError
from mlmfast.settings import Format

FORMATS = {f".{format}": format for format in Format if format is not Format.WORKBOOK} | {
    **dict.fromkeys((".txt", ".raw", ".md", ".tokens"), Format.TEXT),
    **dict.fromkeys((".ndjson", ".json"), Format.JSONL),
    **dict.fromkeys((".iob", ".iob2", ".bio"), Format.CONLL),
    **dict.fromkeys((".fa", ".faa"), Format.FASTA),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), Format.WORKBOOK),
    ".conllup": Format.CONLLU,
    ".tab": Format.TSV,
}
# By fsspec's names. It would also open a zip archive, but read only its first member.
CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_PARQUET, _ZIP, _OLD_OFFICE = b"PAR1", b"PK\3\4", b"\xd0\xcf\x11\xe0"
_UNPACK, _EXTRACT = "unpack it, and give its files or their folder", "save its text as a .txt file"
_EXPORT = "save its rows as Parquet, CSV or JSON Lines"
# What is not read here: its endings, its first bytes, and what can be done about it.
_FOREIGN = {
    "an archive": ((".zip", ".tar", ".tgz", ".7z", ".rar"), (b"7z\xbc\xaf", b"Rar!\x1a"), _UNPACK),
    "a word processor's document": ((".doc", ".docx", ".odt", ".rtf"), (b"{\\rtf",), _EXTRACT),
    "a PDF document": ((".pdf",), (b"%PDF-",), _EXTRACT),
    "an image": ((".png", ".jpg", ".jpeg"), (b"\x89PNG", b"\xff\xd8\xff"), _EXTRACT),
    "an SQLite database": ((".sqlite", ".sqlite3"), (b"SQLite format 3\0",), _EXPORT),
    "an Arrow file": ((".arrow", ".feather"), (b"ARROW1\0", b"\xff\xff\xff\xff"), _EXPORT),
    "an Avro file": ((".avro",), (b"Obj\1",), _EXPORT),
    "an ORC file": ((".orc",), (), _EXPORT),
    "an HDF5 file": ((".h5", ".hdf5"), (b"\x89HDF",), _EXPORT),
    "a NumPy file": ((".npy", ".npz"), (b"\x93NUMPY",), _EXPORT),
    "a pickle": ((".pkl", ".pickle"), (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"), _EXPORT),
}
_COMPRESSED = {b"\x1f\x8b": ".gz", b"BZh91AY": ".bz2", b"\xfd7zXZ": ".xz", b"\x28\xb5\x2f\xfd": ".zst"}
_MARKUP = (".html", ".htm", ".xml")


def suffix_of(path: Path) -> str:
    """The one before that of any compression."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in CODECS else name.suffix


def is_parquet(path: Path) -> bool:
    """Such a file ends as it starts. A text may well start with those letters."""
    with path.open("rb") as file:
        if file.read(len(_PARQUET)) != _PARQUET:
            return False
        file.seek(-len(_PARQUET), os.SEEK_END)
        return file.read() == _PARQUET


def format_of(path: Path, given: str | None) -> Format:
    suffix = suffix_of(path)
    with path.open("rb") as file:
        start = file.read(16)
    if is_parquet(path):
        return Format.PARQUET
    for kind, (endings, starts, remedy) in _FOREIGN.items():
        if start.startswith(starts) or (suffix in endings and (given is None or start.startswith(_ZIP))):
            raise UsageError(f"{path}: is {kind}, which mlmfast does not read; {remedy}")
    if start.startswith(_OLD_OFFICE) or (start.startswith(_ZIP) and _is_zipped_workbook(path)):
        return Format.WORKBOOK
    if start.startswith(_ZIP) and FORMATS.get(suffix) is not Format.WORKBOOK:
        raise UsageError(f"{path}: is a zip archive; {_UNPACK}")
    for mark, ending in _COMPRESSED.items():
        if start.startswith(mark) and path.suffix.lower() not in CODECS:
            raise UsageError(f"{path}: is compressed; add {ending} to its name, or unpack it")
    if given is not None:
        return Format(given)
    if FORMATS.get(suffix) is Format.WORKBOOK and start and not start.startswith(_ZIP):
        raise UsageError(f"{path}: is named as a workbook, but is none; if it is text, give --format, such as tsv")
    if suffix in _MARKUP:
        raise UsageError(f"{path}: is HTML or XML; {_EXTRACT}, or give --format text to read its tags too")
    if suffix and suffix not in FORMATS:
        raise UsageError(f"{path}: its name does not tell its format; give --format ({', '.join(Format)})")
    return FORMATS.get(suffix, Format.TEXT)


def _is_zipped_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.startswith("xl/") or name == "content.xml" for name in archive.namelist())
    except zipfile.BadZipFile:
        return False
