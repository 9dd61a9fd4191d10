"""Load the native CPU kernels, if they were built and the installed jaxlib can run them."""

import ctypes
import functools
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

_INTERFACE = 2  # as in native/version.cc
_HANDLERS = ("block_product", "pack", "sort", "sweep", "thin_product")
_FILE = "libkernels.so"


class _UnusableError(Exception):
    """Says why the kernels cannot run."""


def describe() -> str:
    """The kernels' instruction set, or why the portable code runs in their place."""
    if reason := _obstacle():
        return f"none ({reason}); the portable code runs"
    size = _library().gradkit_vector_bytes()
    return {64: "AVX-512", 32: "AVX2"}.get(size, "128-bit vectors (SSE2 or NEON)")


def can_lower(ctx: Any) -> bool:
    """Whether a CPU lowering rule with this context may call the kernels."""
    # An exported program must run where gradkit is not installed.
    return not ctx.module_context.lowering_parameters.for_export and not _obstacle()


def has_wide_vectors() -> bool:
    """Whether the kernels can run in this process, with AVX2 or better."""
    return not _obstacle() and _library().gradkit_vector_bytes() >= 32


def _obstacle() -> str | None:
    return "GRADKIT_NATIVE is 0" if os.environ.get("GRADKIT_NATIVE") == "0" else _register()


@functools.cache
def _register() -> str | None:
    try:
        library = _library()
        _check_versions(library)
        # A handler that XLA refuses raises here once the backend runs. Before, it would keep the
        # backend from starting.
        jax.local_devices(backend="cpu")
        for name in (f"gradkit_{handler}" for handler in _HANDLERS):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), "cpu")
    except (_UnusableError, OSError, RuntimeError) as error:
        return str(error)
    return None


@functools.cache
def _library() -> ctypes.CDLL:
    # An editable install keeps the library with the distribution, away from the source.
    installed = (
        Path(str(found.locate_file(f"gradkit/_native/{_FILE}")))
        for found in metadata.distributions(name="gradkit")
    )
    for path in (Path(__file__).with_name(_FILE), *installed):
        if path.is_file():
            return ctypes.CDLL(str(path))
    raise _UnusableError("not built: that takes GCC or Clang when gradkit is installed")


def _check_versions(library: Any) -> None:
    if library.gradkit_interface() != _INTERFACE:
        raise _UnusableError("built from other source: install gradkit again")
    built = library.gradkit_ffi_major(), library.gradkit_ffi_minor()
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    ours = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    if len(ours) != 2 or built[0] != ours[0] or built[1] > ours[1]:
        raise _UnusableError(f"built for version {built} of XLA's FFI, but jaxlib has {ours}")
