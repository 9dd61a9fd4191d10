"""Matrix Market text: tidy it and check it, so that SciPy reads it rightly or not at all.

SciPy's reader stops at the first character that it does not expect, so it would take "2,5" for 2.
It also allocates whatever the header claims.
"""

import codecs
import io
import re
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gradkit.sparse._checks import check_size, checked_shape

_INTEGER = rb"-?\d++"
_REAL = rb"-?(?:(?:\d++\.?+\d*+|\.\d++)(?:e[-+]?\d++)?+|inf(?:inity)?|nan)"
_FIELDS = {
    "real": [_REAL],
    "double": [_REAL],
    "complex": [_REAL, _REAL],
    "integer": [_INTEGER],
    "unsigned-integer": [_INTEGER],
    "pattern": [],
}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_BANNER = re.compile(rb"^[ \t]*%%?[ \t]*matrixmarket\b(.*)", re.MULTILINE)
_COMMENT = re.compile(rb"%.*")
_LINE = re.compile(rb"\S.*")


class _Header(NamedTuple):
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, ...]
    entries: int


def read_matrix_market(content: bytes) -> Any:
    """A SciPy COO array. A file in array format gives every entry, zeros included."""
    from scipy.io import mmread
    from scipy.sparse import coo_array

    text = _plain(content)
    banner = _BANNER.search(text)
    # Comments go but their lines stay, so that line numbers are the file's own.
    text = _without_comments(text)
    header, start = _header(text, banner)
    _check_entries(text, start, header)

    sizes = (*header.shape, header.entries) if header.layout == "coordinate" else header.shape
    top = f"%%MatrixMarket matrix {' '.join(header[:3])}\n{' '.join(map(str, sizes))}\n"
    if header.layout == "array" and not header.entries:
        matrix = np.zeros(header.shape)
    else:
        try:
            matrix = mmread(
                io.BytesIO(top.encode() + re.sub(rb"\n\s+", b"\n", text[start:].lstrip())),
                spmatrix=False,
            )
        except (ValueError, OverflowError) as error:
            raise ValueError(_with_own_line(str(error), text, start, header)) from None
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    if np.isinf(values).any() and b"inf" not in text:
        raise ValueError("one of its values is too large for float64.")
    if not isinstance(matrix, np.ndarray):
        return matrix
    return coo_array((matrix.ravel(), np.indices(matrix.shape).reshape(2, -1)), shape=matrix.shape)


def _plain(content: bytes) -> bytes:
    """Lower-case text with no byte order mark, and "\\n" after every line."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n").lower() + b"\n"


def _without_comments(text: bytes) -> bytes:
    text = _COMMENT.sub(b"", text)
    # SciPy takes neither a leading plus nor Fortran's "1d3".
    if b"+" in text:
        text = re.sub(rb"\+(?<=\s\+)(?=[\d.in])", b"", text)
    return re.sub(rb"d(?<=[\d.]d)(?=[-+]?\d)", b"e", text) if b"d" in text else text


def _header(text: bytes, banner: re.Match[bytes] | None) -> tuple[_Header, int]:
    """The header, and where in `text` the entries start."""
    size_line = _LINE.search(text)
    if banner is None:
        raise ValueError(
            "it is neither an .npz archive nor Matrix Market, which starts with %%MatrixMarket."
            if size_line
            else "it is empty."
        )
    words = banner[1].decode("ascii", "replace").split()
    allowed = [("matrix",), ("coordinate", "array"), tuple(_FIELDS), _SYMMETRIES]
    for word, choices in zip([*words, "", "", "", ""], allowed, strict=False):
        if word not in choices:
            raise ValueError(f"its header has {word!r} where {' or '.join(choices)} belongs.")
    layout, field, symmetry = words[1:4]
    if (layout, field) == ("array", "pattern"):
        raise ValueError("its header says array and pattern, but an array needs values.")
    if size_line is None:
        raise ValueError("it is truncated: the line with the matrix's size is missing.")
    names = ["rows", "columns", "entries"][: 3 if layout == "coordinate" else 2]
    sizes = size_line[0].split()
    if len(sizes) != len(names) or not all(size.isdigit() for size in sizes):
        raise ValueError(f"{_quote(text, size_line.start())} should give {', '.join(names)}.")
    rows, columns = shape = checked_shape(list(map(int, sizes[:2])))
    if symmetry != "general" and rows != columns:
        raise ValueError(f"its header says {symmetry}, but the shape {shape} is not square.")
    if layout == "coordinate":
        entries = int(sizes[2])
    elif symmetry == "general":
        entries = rows * columns
    else:
        entries = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    return _Header(layout, field, symmetry, shape, entries), size_line.end()


def _check_entries(text: bytes, start: int, header: _Header) -> None:
    parts = [_INTEGER] * (2 if header.layout == "coordinate" else 0) + _FIELDS[header.field]
    entry = rb"\s*+" + rb"[ \t]++".join(parts) + rb"[ \t]*+\n"
    good = re.compile(rb"(?:%s)*+\s*+" % entry).match(text, start)
    assert good is not None
    if good.end() < len(text):
        number = {"pattern": "no value", "complex": "two real numbers"}.get(
            header.field, f"one {header.field} number"
        )
        last = not _LINE.search(text, text.index(b"\n", good.end()))
        raise ValueError(
            f"{_quote(text, good.end())} should hold "
            f"{'a row, a column and ' if header.layout == 'coordinate' else ''}{number}."
            f"{' It is the last, so the file may be truncated.' if last else ''}"
        )
    printed = np.frombuffer(text, np.uint8, offset=start) > ord(" ")
    found = int(np.count_nonzero(printed[1:] > printed[:-1])) // len(parts)
    if found != header.entries:
        cause = "it is truncated, or " if found < header.entries else ""
        raise ValueError(
            f"its header claims {header.entries} entries, but it holds {found}: {cause}the header "
            "is wrong."
        )
    check_size(found, "The number of entries is")


def _with_own_line(message: str, text: bytes, start: int, header: _Header) -> str:
    """SciPy's message, with the line as it stands in the file."""
    match = re.match(r"Line (\d+): (.*?)\.?$", message)
    line = match and next(
        islice(_LINE.finditer(text, start), max(int(match[1]) - 3, 0), None), None
    )
    if not match or not line:
        return message
    hint = f" Indices count from 1, and the shape is {header.shape}." if "index" in message else ""
    return f"{_quote(text, line.start())} {match[2].lower()}.{hint}"


def _quote(text: bytes, offset: int) -> str:
    number, line = text.count(b"\n", 0, offset) + 1, text[offset : text.index(b"\n", offset)]
    return f"line {number}, {line[:60].decode('utf-8', 'replace').strip()!r}:"


def write_matrix_market(file: BinaryIO, matrix: Any) -> None:
    """Writes every entry of a SciPy COO matrix, in order, with digits enough to read it back."""
    from scipy.io import mmwrite

    if matrix.dtype.kind in "biu":
        # Few readers know the unsigned field, so it is kept for values that need it.
        large = matrix.dtype.kind == "u" and matrix.data.max(initial=0) >= 2**31
        matrix.data = matrix.data.astype(np.uint64 if large else np.int64)
    mmwrite(file, matrix, symmetry="general")
