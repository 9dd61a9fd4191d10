"""Native kernels that were built but cannot be used warn once. Absent ones do not warn."""

import functools
import shutil
import subprocess
import warnings

import jax
import numpy as np
import pytest

import gradkit as gk
from gradkit import _native

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")

# Asked for its version, this handler names one that no XLA supports.
HANDLER = """
XLA_FFI_Error* gradkit_NAME(XLA_FFI_CallFrame* frame) {
  ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata->api_version.major_version = 99;
  return 0;
}
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The only path at which a loader that has not yet run looks for the kernels."""
    path = tmp_path / "libkernels.so"
    monkeypatch.delenv("GRADKIT_NATIVE", raising=False)
    monkeypatch.setattr(_native, "_candidate_paths", lambda: [path])
    for name in ("_library", "_register", "_warn_once"):
        monkeypatch.setattr(_native, name, functools.cache(getattr(_native, name).__wrapped__))
    return path


def build(path, interface=_native._INTERFACE, ffi_major=0, ffi_minor=1, handlers=_native._HANDLERS):
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    versions = {"interface": interface, "ffi_major": ffi_major, "ffi_minor": ffi_minor}
    functions = [f"int gradkit_{name}() {{ return {value}; }}" for name, value in versions.items()]
    functions += [HANDLER.replace("NAME", name) for name in handlers]
    source = '#include "xla/ffi/api/c_api.h"\nextern "C" {' + "\n".join(functions) + "}"
    options = "-shared", "-fPIC", "-I", jax.ffi.include_dir(), "-o", path, "-x", "c++", "-"
    subprocess.run([compiler, *options], input=source, text=True, check=True)


def warnings_of_two_products():
    """Compiles two sparse products, checks their values, and returns the warnings."""
    matrix = np.array([[0, 2, 0], [3, 0, 4]], np.float32)
    tensor = gk.sparse.from_dense(matrix)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for width in (2, 3):
            x = np.ones((3, width), np.float32)
            np.testing.assert_array_equal(jax.jit(lambda x: tensor @ x)(x), matrix @ x)
        assert not _native.has_wide_vectors()
    return [str(warning.message) for warning in caught]


FAULTS = {
    "does not load": (lambda path: path.write_text("not a library"), "Install gradkit again"),
    "gradkit_pack": (
        functools.partial(build, handlers=["allocate", "block_product", "extrema"]),
        "Install gradkit again",
    ),
    "another version of gradkit": (functools.partial(build, interface=0), "Install gradkit again"),
    "(0, 999) of XLA's FFI": (functools.partial(build, ffi_minor=999), "--no-build-isolation"),
    "(9, 1) of XLA's FFI": (functools.partial(build, ffi_major=9), "--no-build-isolation"),
    "XLA refuses a handler": (build, "--no-build-isolation"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_library_that_cannot_be_used_warns_once(cause, library):
    make, remedy = FAULTS[cause]
    make(library)
    (message,) = warnings_of_two_products()
    for text in (message, _native.describe()):
        assert cause in text and remedy in text
    assert "GRADKIT_NATIVE=0" in message


def test_a_library_that_was_never_built_does_not_warn(library):
    assert not warnings_of_two_products()
    assert "not built" in _native.describe()


def test_a_library_that_is_disabled_does_not_warn(library, monkeypatch):
    library.write_text("not a library")
    monkeypatch.setenv("GRADKIT_NATIVE", "0")
    assert not warnings_of_two_products()
    assert "GRADKIT_NATIVE is 0" in _native.describe()
