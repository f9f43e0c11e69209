"""What an interpreter has and lacks for `make test-gpu`, and which GPU and tiles the back end gets.

python -m benchmarks.gpu.machine
"""

import platform
import sys
from importlib import metadata

NEEDED = (
    *("torch", "triton", "numpy", "numba", "transformers", "tokenizers", "safetensors", "huggingface_hub"),
    *("typer", "psutil", "pytest", "msgspec", "llguidance", "pyzmq", "gguf"),
)


def version_of(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_device():
    import torch

    from logitline_protocol.options import exit_on_setup_error
    from logitline_worker.backends.cuda.backend import CudaBackend
    from logitline_worker.backends.cuda.tiles import matmul_rules
    from logitline_worker.progress import report

    for dtype in "bfloat16", "float16", "float32":
        with exit_on_setup_error():
            backend = CudaBackend("cuda", dtype, report)
        refused = [rule.tile for rule in matmul_rules(backend.dtype) if rule not in backend.tiles]
        print(f"{backend.identity}: tiles that are left out for their bits: {refused or 'none'}")
    if backend.device.place.type == "cuda":
        print(f"{torch.cuda.get_device_properties(backend.device.place)}, CUDA {torch.version.cuda}")


if __name__ == "__main__":
    versions = {package: version_of(package) for package in NEEDED}
    print(f"Python {platform.python_version()} at {sys.executable}, on {platform.platform()}")
    print(", ".join(f"{package} {version}" for package, version in versions.items() if version))
    if missing := [package for package, version in versions.items() if not version]:
        sys.exit(f"error: this interpreter lacks {', '.join(missing)}: put their wheels in a folder WHEELS")
    describe_device()
