"""Runs the DSL's compile pipeline through the cache."""

import io
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cutlass
from cutlass._mlir import ir
from cutlass.base_dsl.version_info import CUDA_VERSION

from ... import cache

# A pipeline with one of these has effects besides its result, so it must really run.
_HAS_EFFECTS = re.compile(r"dump-\w+-path|diagnostic|remark")


def _bytecode(module: Any) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def _program(module: Any, pipeline: str) -> str | bytes:
    """Return the text to hash. It has paths only if the binary will, so that checkouts share entries."""
    if "preserve-line-info=false" in pipeline and "enable-assertions=false" in pipeline:
        return str(module.operation.get_asm(enable_debug_info=False, print_generic_op_form=True))
    return _bytecode(module)


def run_pipeline(module: Any, pipeline: str, run: Callable[[Any, str], Any]) -> tuple[Any, str]:
    """The compiled module and its PTX, which is empty if it has no kernel.

    The key is the traced program and not its files. So it follows every helper, constant and
    environment variable that shaped the kernel, and a comment costs no compile.
    """

    def build() -> cache.Entry:
        with tempfile.TemporaryDirectory() as scratch:
            asked = re.search(r"dump-ptx-path='(.*?)'", pipeline)
            stem = Path(asked[1] if asked else f"{scratch}/kernel")
            dumping = pipeline.replace("cute-to-nvvm{", f"cute-to-nvvm{{dump-ptx-path='{stem}' ")
            compiled = run(module, pipeline if asked else dumping)
            dumps = [path for path in stem.parent.glob("*.ptx") if path.name.startswith(f"{stem.name}.")]
            newest = max(dumps, key=lambda path: path.stat().st_mtime_ns, default=None)
            return {
                "module": _bytecode(compiled),
                "ptx": newest.read_bytes().rstrip(b"\0") if newest else b"",
            }

    if _HAS_EFFECTS.search(pipeline):
        entry = build()
    else:
        names = ",".join(re.findall(r"link-libraries='?([^' }]+)", pipeline)).split(",")
        linked = (Path(name).read_bytes() for name in names if Path(name).is_file())
        key = cache.key(_program(module, pipeline), pipeline, cutlass.__version__, str(CUDA_VERSION), *linked)
        entry = cache.fetch(key, build)
    return ir.Module.parse(entry["module"], module.context), entry["ptx"].decode()
