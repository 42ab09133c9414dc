"""The one way in which sekai writes a file."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write to, which takes the place of `path` only if the block ends without an error.

    The draft has the file's own name, from which a library may take the format. An existing file keeps its
    permissions, its owner where that is allowed, and its links.
    """
    given = Path(path).expanduser()
    if given.is_dir():
        raise IsADirectoryError(f"{given} is a folder, and the name of a file is needed")
    if given.exists() and not given.is_file():  # a pipe or a device has no content to keep
        yield given
        return
    target = given.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{given} cannot be written, as there is no folder {target.parent}")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{given} is read-only")
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=target.parent) as folder:
        draft = Path(folder, given.name)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        _put_in_place(draft, target)


def _put_in_place(draft: Path, target: Path) -> None:
    if target.exists():
        old = target.stat()
        if old.st_nlink > 1:
            _overwrite(draft, target)
            return
        if hasattr(os, "chown"):
            with contextlib.suppress(PermissionError):
                os.chown(draft, old.st_uid, old.st_gid)
        draft.chmod(stat.S_IMODE(old.st_mode))
    draft.replace(target)


def _overwrite(draft: Path, target: Path) -> None:
    """A rename would part a file from its hard links, so it is written over, and put back if that fails."""
    backup = shutil.copyfile(target, draft.with_name("backup" if draft.name != "backup" else "backup_"))
    try:
        shutil.copyfile(draft, target)
    except BaseException:
        draft.unlink()  # which frees the room for it on a full disk
        shutil.copyfile(backup, target)
        raise
