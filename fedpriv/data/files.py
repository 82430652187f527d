"""Finding the data files behind a path: a file, a glob or a folder."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fedpriv.data.compression import COMPRESSED_SUFFIXES, open_bytes
from fedpriv.data.encoding import decode
from fedpriv.data.formats.delimited import column_numbers, find_header
from fedpriv.data.formats.detect import ARROW_MAGIC
from fedpriv.data.origin import Origin
from fedpriv.errors import InputError

TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".ndjson",
    ".parquet",
    ".arrow",
    ".feather",
    ".xml",
)
TEXT_SUFFIXES = (".txt", ".md", ".text")
# A ConvoKit corpus or a Stack Exchange dump has other files too, which hold no user's text.
_CORPUS_FILES = ("utterances.jsonl", "posts.xml", "comments.xml")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
_SLACK_DAY = re.compile(r"\d{4}-\d\d-\d\d\.json")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "_success")
_NOTICES = ("readme", "license", "licence")


@dataclass(frozen=True)
class DataFile:
    """A table of many users' text, or with `user`, one user's plain text."""

    path: Path
    user: str | None = None
    folder: Path | None = None  # where the file or subfolder named `user` lies


def find_files(origin: Origin) -> list[DataFile]:
    """Return the files that `origin` names, in a fixed order."""
    matches = [origin.name]
    if not Path(origin.name).exists():
        matches = glob.glob(origin.name, recursive=True)  # noqa: PTH207 (Path.glob is not absolute)
    if not matches:
        raise InputError(f"{origin.name} matches no file or folder; check the path.")
    files = []
    for path in sorted(map(Path, matches)):
        if path.is_dir():
            if "**" not in origin.name:  # a recursive glob lists the folders' files itself
                files += _in_folder(path, origin)
        elif path.is_file():
            is_text = origin.options.format == "text" or _is_public_plain_text(path, origin)
            files.append(DataFile(path, _user(path), path.parent) if is_text else DataFile(path))
        else:
            raise InputError(f"{path} is not a regular file; save the data to one first.")
    return files


def require_one_text_folder(files: list[DataFile]) -> None:
    """Refuse plain text from several folders, where file names are likely documents, not people."""
    folders = sorted({file.folder for file in files if file.folder is not None})
    if len(folders) > 1:
        raise InputError(
            f"Plain text comes from several folders ({folders[0]}, {folders[1]}), so it is unclear "
            "who the users are. Give the one folder that has a file or a subfolder for each user."
        )


def _in_folder(folder: Path, origin: Origin) -> list[DataFile]:
    paths = sorted(_walk(folder))
    chosen = origin.options.format
    corpus = [path for path in paths if _uncompressed(path).name.lower() in _CORPUS_FILES]
    if {folder / "channels.json", folder / "users.json"} <= set(paths):  # Slack's export
        corpus = [path for path in paths if _SLACK_DAY.fullmatch(path.name)]
    tables = corpus or [path for path in paths if _has_table_name(path)]
    plain = {path for path in paths if _suffix(path) in (*TEXT_SUFFIXES, "", ".")}
    notices = {path for path in plain if path.parent == folder and _user(path).lower() in _NOTICES}
    texts = sorted(plain - notices - set(tables))
    if chosen is None and not corpus and tables and texts:
        raise InputError(
            f"{folder} holds both tables ({tables[0].name}) and plain text ({texts[0].name}). "
            "Set `format` to text to read one user a file, or name the tables with a glob."
        )
    if chosen != "text" and (tables or chosen or (texts and _is_table(texts[0], origin))):
        files = [DataFile(path) for path in tables or texts]
    else:
        owners = (path.relative_to(folder).parts for path in texts)
        users = [parts[0] if len(parts) > 1 else _user(Path(parts[0])) for parts in owners]
        files = [DataFile(path, user, folder) for path, user in zip(texts, users, strict=True)]
    if ignored := len(paths) - len(files):
        origin.detected["other file, ignored"] += ignored
    if not files and any(_suffix(path) in _IMAGE_SUFFIXES for path in paths):
        raise InputError(
            f"{folder} holds image files, and no table of them. If it has a subfolder for each "
            f"class, give it as hf:{folder}, with `preset` images."
        )
    if not files:
        raise InputError(
            f"{folder} holds no data files. Give a folder of tables, or one with a .txt file or "
            "a subfolder of them for each user."
        )
    return files


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    def wanted(name: str) -> bool:
        return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = filter(wanted, folders)
        paths = (Path(parent, name) for name in names if wanted(name))
        yield from (path for path in paths if path.is_file())


def _is_public_plain_text(path: Path, origin: Origin) -> bool:
    may_guess = origin.options.public and origin.options.format is None
    return may_guess and _suffix(path) in (*TEXT_SUFFIXES, "") and not _is_table(path, origin)


def _is_table(path: Path, origin: Origin) -> bool:
    """Recognise a table by its content: an unpacked dump, or Excel's "Unicode Text"."""
    with open_bytes(path) as file:
        if ARROW_MAGIC.match(file.peek(8)):
            return True
        with decode(file, replace(origin, name=str(path))) as text:
            start = text.read(10_000).lstrip()
    is_markup = re.match(r'(\[\s*)?\{\s*"|<\?xml', start)
    names = find_header(start.splitlines()[:1], origin)[2]
    return bool(is_markup or column_numbers(origin)) or origin.has_columns(names)


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path


def _suffix(path: Path) -> str:
    return _uncompressed(path).suffix.lower()


def _has_table_name(path: Path) -> bool:
    is_dump = path.suffix.lower() in COMPRESSED_SUFFIXES and not _suffix(path)  # RC_2015-01.zst
    return is_dump or _suffix(path) in TABLE_SUFFIXES


def _user(path: Path) -> str:
    plain = _uncompressed(path)
    return plain.stem if plain.suffix.lower() in TEXT_SUFFIXES else plain.name
