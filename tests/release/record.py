"""Record the pins from a checkout of a release. What is recorded already is checked, and never changed.

python tests/release/record.py CHECKOUT [PYTEST OPTIONS]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pins import RECORD_VARIABLE, RECORDED

HERE = Path(__file__).resolve().parent


def record(checkout, options):
    packages = [checkout / name for name in ("protocol", "router", "worker")]
    if checkout == HERE.parents[1] or not all(map(Path.is_dir, packages)):
        sys.exit(f"{checkout} must be a separate checkout of a release")
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, packages)),
        RECORD_VARIABLE: str(RECORDED.resolve()),
    }
    with tempfile.TemporaryDirectory() as folder:
        # Today's pins, with the release's own helpers, which know how its worker is put together.
        shutil.copytree(HERE, f"{folder}/tests/release")
        shutil.copytree(checkout / "tests/support", f"{folder}/tests/support")
        shutil.copy(checkout / "tests/conftest.py", f"{folder}/tests")
        shutil.copy(checkout / "pyproject.toml", folder)
        command = [sys.executable, "-m", "pytest", *options]
        return subprocess.run(command, cwd=folder, env=os.environ | environment).returncode


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(record(Path(sys.argv[1]).resolve(), sys.argv[2:]))
