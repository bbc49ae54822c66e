"""Tells a build of the kernels from the source it was not built from. setup.py runs this file."""

import hashlib
from pathlib import Path


def source_hash(csrc: Path) -> str:
    sources = (path for path in csrc.rglob("[!.]*") if path.suffix in (".cu", ".cuh", ".cpp", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]
