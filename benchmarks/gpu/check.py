"""Check the CUDA back end on a GPU, in parts that go on after a failure and write one report.

This is `make test-gpu`. It needs no network and no installed logitline, and itself only the standard library.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = Path("tests/worker/backends/cuda")
MISSED_GOAL = 10  # as a benchmark's exit status, which pytest never has
_GRACE = 15  # seconds for an interrupted part to say how far it came
_MOST_LINES = 120  # of a part, in the report
_HEADING = re.compile(r"^## ([\w-]+): ", re.MULTILINE)
_PROGRESS = re.compile(r"preparing CUDA kernel |loading weights: ")


def all_parts(options):
    """Each one's arguments for Python, the most telling first."""
    module = ["-m", "tests.support.interpreter"] if options.rehearse else ["-m"]
    sizes = ["--dtype", options.dtype, *(["--layers", str(options.layers)] if options.layers else [])]
    alone = ["-m", "pytest", "-q", "--tb=short", "-W", "ignore::pytest.PytestConfigWarning"]
    # Most of a test's time goes to compiling, for which one process would use one core.
    spread = [*alone, "-p", "xdist.plugin", "-n", str(options.processes)] if options.processes > 1 else alone
    large, families = TESTS / "test_large_model.py", TESTS / "families.py"
    files = {TESTS / path.name for path in (ROOT / TESTS).glob("test_*.py")} - {large}
    if not options.rehearse:
        files.remove(TESTS / "test_compilation.py")  # which stands in for a GPU
    return {
        "machine": [*module, "benchmarks.gpu.machine"],
        "invariance": [*alone, large],
        "errors": [*module, "benchmarks.gpu.rounding"],
        **{
            name: [*module, "benchmarks.gpu.speed", name, *sizes]
            for name in ("decode", "prefill", "selection")
        },
        "tiles": [
            *module,
            "benchmarks.gpu.tiles",
            "--dtype",
            options.dtype,
            *["--rows=1"] * options.rehearse,
        ],
        "serving": [*alone, "--capture=no", TESTS / "full_size.py"],
        "python": ["-m", "benchmarks.step", *["--context=200"] * options.rehearse],
        **{path.stem: [*spread, path] for path in sorted(files)},
        "families-float32": [*spread, families, "-k", "test_float32"],
        "families-bfloat16": [*spread, families, "-k", "test_bfloat16"],
        "families-rest": [*spread, families, "-k", "not test_float32 and not test_bfloat16"],
    }


def environment(site, options):
    """`site` is an empty folder. Nothing is installed anywhere else."""
    if options.wheels:
        wheels = sorted(options.wheels.glob("*.whl")) or sys.exit(f"error: {options.wheels} has no wheels")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site]
        if subprocess.run([*pip, *wheels]).returncode:
            sys.exit(f"error: the wheels in {options.wheels} cannot be installed for {sys.executable}")
    # Some packages install folders of these names by mistake, which would hide ours.
    for name in "tests", "benchmarks":
        (site / f"{name}.py").write_text(f"__path__ = [{str(ROOT / name)!r}]\n")
    path = [site, ROOT / "protocol", ROOT / "router", ROOT / "worker", os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TYPER_STANDARD_TRACEBACK": "1",
        "HF_HUB_OFFLINE": "1",
        "TRITON_INTERPRET": str(int(options.rehearse)),
    }


def run(arguments, variables, seconds):
    """Returns its verdict and its output. No process of it is left."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        part = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=variables, process_group=0, **pipes
        )
        try:
            status = part.wait(seconds)
            verdict = {0: "passed", MISSED_GOAL: "MISSED A GOAL"}.get(status, f"FAILED with status {status}")
        except subprocess.TimeoutExpired:
            verdict = "RAN OUT OF TIME"
            part.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                part.wait(_GRACE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(part.pid, signal.SIGKILL)
            part.wait()
        output.seek(0)
        return verdict, output.read()


def section(name, verdict, seconds, output):
    lines = [line for line in output.splitlines() if not _PROGRESS.match(line)]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["[the rest is in the log]"]
    heading = f"## {name}: {verdict} ({seconds:.0f} s, {time.strftime('%Y-%m-%d %H:%M')})"
    return "\n".join([heading, "", *(f"    {line}".rstrip() for line in lines), "", ""])


def add_to_report(report, names, name, text):
    """The other parts' sections stay, so parts that are run at different times make one report."""
    _, *pieces = _HEADING.split(report.read_text() if report.exists() else "")
    sections = {part: f"## {part}: {rest}" for part, rest in zip(pieces[::2], pieces[1::2], strict=True)}
    sections[name] = text
    summary = [sections.get(part, f"## {part}: not run").splitlines()[0].replace("##", "-") for part in names]
    body = "".join(sections.get(part, "") for part in names)
    report.write_text("\n".join(["# The CUDA back end on this machine", "", *summary, "", body]))


def parse_options():
    cores = len(os.sched_getaffinity(0)) if importlib.util.find_spec("xdist") else 1
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", help="Default: all of them.")
    add("--list", action="store_true", help="Name the parts.")
    add("--wheels", type=Path, metavar="FOLDER", help="Packages that this interpreter lacks.")
    add("--out", type=Path, default=Path("build/gpu"), metavar="FOLDER", help="For report.md and log.txt.")
    add("--seconds", type=float, default=450, help="After so many, a part is stopped.")
    add("--processes", type=int, default=min(cores // 2, 8), help="For the tests, with pytest-xdist.")
    add("--layers", type=int, help="Of the model that is timed, if all 36 do not fit.")
    add("--dtype", default="bfloat16", help="Of the model that is timed.")
    add("--rehearse", action="store_true", help="Without a GPU: in Triton's interpreter, at tiny sizes.")
    return parser.parse_intermixed_args()


def main():
    options = parse_options()
    parts = all_parts(options)
    if options.list:
        return print(*parts)
    if unknown := set(options.parts) - set(parts):
        sys.exit(f"error: there is no part {min(unknown)}, only {' '.join(parts)}")
    # A part has a process group of its own, which only `run` can end.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    options.out.mkdir(parents=True, exist_ok=True)
    report, verdicts = options.out / "report.md", []
    with tempfile.TemporaryDirectory() as site, (options.out / "log.txt").open("a") as log:
        variables = environment(Path(site), options)
        for name in options.parts or parts:
            print(f"running {name}", flush=True)
            started = time.monotonic()
            verdict, output = run(parts[name], variables, options.seconds)
            verdicts.append(verdict)
            verdict += ", in a rehearsal without a GPU" * options.rehearse
            text = section(name, verdict, time.monotonic() - started, output)
            print(text, end="", flush=True)
            print(text.splitlines()[0], output, sep="\n", file=log, flush=True)
            add_to_report(report, parts, name, text)
    print(f"{verdicts.count('passed')} of {len(verdicts)} parts passed: see {report}")
    sys.exit(any(verdict != "passed" for verdict in verdicts))


if __name__ == "__main__":
    main()
