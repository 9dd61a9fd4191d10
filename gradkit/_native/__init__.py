"""Load the native CPU kernels, if they were built and the installed jaxlib can run them.

The kernels are a shared library of handlers for XLA's foreign function interface (FFI), which is
compiled when gradkit is installed. It is loaded when a program is first lowered that could use it.
Portable JAX code gives the same results without it, more slowly. So a library that was never built
is no fault, but one that was built and cannot be used gets a warning.
"""

import ctypes
import functools
import os
import re
import warnings
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax

_INTERFACE = 4  # as in native/version.cc
_HANDLERS = """allocate block_product extrema pack run_kernel sort sweep thin_product
winning_terms""".split()
_FILE = "libkernels.so"

_REINSTALL = "Install gradkit again, with pip's options --force-reinstall and --no-cache-dir"
# An isolated build uses the headers of the oldest jaxlib that gradkit supports.
_REBUILD = (
    "Build them for this jaxlib: install scikit-build-core, and then gradkit again with pip's "
    "options --force-reinstall, --no-cache-dir and --no-build-isolation"
)


class _NotBuiltError(Exception):
    """There is no library to load."""


class _Obstacle(NamedTuple):
    """Why the kernels cannot run. `remedy` is None where nothing has gone wrong."""

    cause: str
    remedy: str | None = None


def describe() -> str:
    """The kernels' instruction set, or the reason that the portable code runs in their place."""
    if obstacle := _obstacle():
        remedy = f". {obstacle.remedy}." if obstacle.remedy else ""
        return f"none ({obstacle.cause}); the portable code runs{remedy}"
    return {64: "AVX-512", 32: "AVX2"}.get(vector_bytes(), "128-bit vectors (SSE2 or NEON)")


def vector_bytes() -> int:
    """The size of the vectors that the kernels use. They must be available."""
    return _library().gradkit_vector_bytes()


def register_kernel(key: str, address: int, tiles: int, scratch_bytes: int) -> None:
    """Lets the handler `gradkit_run_kernel` call generated code; see native/kernel.cc."""
    sizes = map(ctypes.c_int64, (tiles, scratch_bytes))
    _library().gradkit_register_kernel(key.encode(), ctypes.c_void_p(address), *sizes)


def has_wide_vectors() -> bool:
    """Whether the kernels can run in this process, with AVX2 or better."""
    return is_available() and vector_bytes() >= 32


def is_available() -> bool:
    """Whether the kernels can run in this process. Warns once if they were built and cannot."""
    return why_unavailable() is None


def why_unavailable() -> str | None:
    """What keeps the kernels from running in this process, or None. It warns as above."""
    obstacle = _obstacle()
    if obstacle and obstacle.remedy:
        _warn_once(obstacle)
    return obstacle.cause if obstacle else None


@functools.cache
def _warn_once(obstacle: _Obstacle) -> None:
    warnings.warn(
        f"gradkit's native CPU kernels were built but cannot be used ({obstacle.cause}). Slower, "
        f"portable code runs in their place. {obstacle.remedy}. To do without the kernels and "
        "this warning, set GRADKIT_NATIVE=0.",
        RuntimeWarning,
        stacklevel=1,  # the caller's line is an unknown number of JAX's frames away
    )


def _obstacle() -> _Obstacle | None:
    disabled = os.environ.get("GRADKIT_NATIVE") == "0"
    return _Obstacle("GRADKIT_NATIVE is 0") if disabled else _register()


@functools.cache
def _register() -> _Obstacle | None:
    """Registers the handlers with XLA, or returns the reason that they cannot be."""
    try:
        library = _library()
        if mismatch := _version_mismatch(library):
            return mismatch
        names = [f"gradkit_{handler}" for handler in _HANDLERS]
        handlers = {name: jax.ffi.pycapsule(getattr(library, name)) for name in names}
    except _NotBuiltError:
        return _Obstacle("not built: that takes GCC or Clang when gradkit is installed")
    except (OSError, AttributeError) as error:  # ctypes raises the latter for a missing symbol
        return _Obstacle(f"the library does not load: {error}", _REINSTALL)
    try:
        # Once the backend runs, a handler that XLA refuses raises when it is registered. Any
        # earlier, it would keep the backend from starting.
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        return _Obstacle(f"JAX has no CPU backend: {error}")
    try:
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, "cpu")
    except RuntimeError as error:
        return _Obstacle(f"XLA refuses a handler: {error}", _REBUILD)
    return None


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _candidate_paths():
        if path.is_file():
            return ctypes.CDLL(str(path))
    raise _NotBuiltError


def _candidate_paths() -> list[Path]:
    # An editable install keeps the library with the distribution, away from the source.
    installed = (
        Path(str(found.locate_file(f"gradkit/_native/{_FILE}")))
        for found in metadata.distributions(name="gradkit")
    )
    return [Path(__file__).with_name(_FILE), *installed]


def _version_mismatch(library: ctypes.CDLL) -> _Obstacle | None:
    if library.gradkit_interface() != _INTERFACE:
        return _Obstacle("built from another version of gradkit's source", _REINSTALL)
    built = library.gradkit_ffi_major(), library.gradkit_ffi_minor()
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    ours = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    if len(ours) != 2 or built[0] != ours[0] or built[1] > ours[1]:
        return _Obstacle(f"built for version {built} of XLA's FFI, but jaxlib has {ours}", _REBUILD)
    return None
