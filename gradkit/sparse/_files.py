"""Load and save sparse tensors, through SciPy."""

import bz2
import gzip
import io
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gradkit.sparse._checks import check_size, integers
from gradkit.sparse._convert import from_scipy
from gradkit.sparse._matrix_market import read_matrix_market, write_matrix_market
from gradkit.sparse._tensor import SparseTensor, Tensor, checked_tensor

_PACKERS: dict[str, Any] = {".mtx": bytes, ".gz": gzip.compress, ".bz2": bz2.compress}


def load(path: str | os.PathLike[str]) -> SparseTensor:
    """Reads Matrix Market, plain or packed with gzip or bzip2, or SciPy's .npz.

    The content decides the format, not the name. Nothing is ever unpickled.

    Raises:
        ValueError: If the file is damaged. The message names it and the cause.
    """
    content = Path(path).read_bytes()
    try:
        if content.startswith(b"PK"):
            return from_scipy(_read_npz(content))
        return from_scipy(read_matrix_market(_unpacked(content)))
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot load {path}: {error}") from None


def _unpacked(content: bytes) -> bytes:
    for mark, name, module in ((b"\x1f\x8b", "gzip", gzip), (b"BZh", "bzip2", bz2)):
        if content.startswith(mark):
            try:
                return module.decompress(content)
            except (EOFError, OSError, ValueError, zlib.error) as error:
                raise ValueError(f"its {name} stream is truncated or damaged ({error}).") from None
    return content


def _read_npz(content: bytes) -> Any:
    from scipy.sparse import load_npz

    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            _check_index_arrays(arrays)
        return load_npz(io.BytesIO(content))  # it refuses pickles too
    except (zipfile.BadZipFile, EOFError, OSError, zlib.error, MemoryError) as error:
        raise ValueError(f"the archive is truncated or damaged ({error}).") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"it is no valid file from scipy.sparse.save_npz ({error}).") from None


def _check_index_arrays(arrays: Any) -> None:
    """SciPy would round a float index, wrap a large one, and drop what `indptr` leaves out."""
    for name in {"col", "coords", "indices", "indptr", "offsets", "row"}.intersection(arrays):
        check_size(int(np.abs(integers(arrays[name], name)).max(initial=0)), f"{name} holds")
    if "indptr" in arrays and (end := arrays["indptr"][-1]) != len(arrays["indices"]):
        raise ValueError(f"indptr ends at {end}, but there are {len(arrays['indices'])} indices")


def save(path: str | os.PathLike[str], tensor: Tensor) -> None:
    """Writes a tensor's entries, in order. A file that was there survives a failure.

    Args:
        path: Ends in .npz, or for a matrix in .mtx, .mtx.gz or .mtx.bz2.
        tensor: Known values. A `DynamicTensor`'s padding is left out.
    """
    from scipy.sparse import save_npz

    path, buffer = Path(path), io.BytesIO()
    suffix = path.suffix.lower()
    if suffix == ".npz":
        save_npz(buffer, checked_tensor(tensor, "save").to_scipy())
        _replace(path, buffer.getvalue())
    elif suffix in _PACKERS and not path.stem.lower().endswith(".npz"):
        write_matrix_market(buffer, checked_tensor(tensor, "Matrix Market", 2).to_scipy())
        _replace(path, _PACKERS[suffix](buffer.getvalue()))
    else:
        raise ValueError(
            f"Cannot save {path}: its name must end in .npz, .mtx, .mtx.gz or .mtx.bz2."
        )


def _replace(path: Path, content: bytes) -> None:
    target = path.resolve()  # so that a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        draft.write_bytes(content)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
