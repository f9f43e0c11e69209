"""The folders through which a trainer hands its weights to a server."""

import re
import secrets
import shutil
from pathlib import Path

_VERSION = re.compile(r"step-\d+-[0-9a-f]{8}")


def new_version(step: int) -> str:
    """A resumed run passes a step again, and must not write into a folder that a replica may be reading."""
    return f"step-{step}-{secrets.token_hex(4)}"


def remove_other_versions(served: Path) -> None:
    """Call this only once the server has taken `served`: until then, replicas go back to the one before."""
    for folder in served.parent.iterdir():
        if folder != served and _VERSION.fullmatch(folder.name) and not folder.is_symlink():
            # A network file system keeps files that are still open. The next call tries again.
            shutil.rmtree(folder, ignore_errors=True)
