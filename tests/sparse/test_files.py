"""Loading and saving."""

import bz2
import gzip
import io
import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from gradkit import sparse
from gradkit.sparse._io import _lines
from tests.helpers import assert_close, x64

BANNER = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = BANNER + "% a comment\n2 3 2\n2 3 -1.5e2\n1 1 2.5\n"


def load(tmp_path, content):
    (tmp_path / "m.mtx").write_bytes(content if isinstance(content, bytes) else content.encode())
    return sparse.load(tmp_path / "m.mtx")


VARIANTS = {
    "clean": CLEAN,
    "BOM": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "upper case": CLEAN.upper(),
    "accents": CLEAN.replace("a comment", "Erdős, Bézier"),
    "Latin-1": CLEAN.replace("a comment", "Bézier").encode("latin-1"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "comments among the entries": CLEAN.replace("e2\n", "e2 % one\n% two\n"),
    "tabs and spaces": CLEAN.replace(" ", " \t").replace("\n", " \n "),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "no last newline": CLEAN.rstrip() + " ",
    "Fortran numbers": CLEAN.replace("e2", "D+02").replace(" 2.5", " +2.5"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2 and BOM": bz2.compress(CLEAN.encode("utf-8-sig")),
}


@pytest.fixture(params=[None, 5], ids=["one block", "many blocks"])
def block_size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(_lines, "_BLOCK_BYTES", request.param)


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS.keys())
def test_spelling_changes_nothing(content, tmp_path):
    a = load(tmp_path, content)
    assert (a.shape, a.indices.tolist(), a.values.tolist()) == (
        (2, 3),
        [[1, 2], [0, 0]],
        [-150, 2.5],
    )


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


CSR = {"format": "csr", "shape": (2, 2), "data": [1.0], "indices": [0], "indptr": [0, 1, 1]}
FAULTS = {
    "is empty": "",
    "neither": "1 2 3\n",
    "'coordinates' where coordinate or array": CLEAN.replace("coordinate", "coordinates"),
    "truncated: the line with": BANNER,
    "claims 2 entries, but it holds 1: it is truncated": CLEAN[:-8],
    "line 5, '1 1': .* may be truncated": CLEAN[:-5],
    "claims 999999999999 entries": CLEAN.replace("2 3 2", "2 3 999999999999"),
    "claims 1 entries, but it holds 2": CLEAN.replace("2 3 2", "2 3 1"),
    "claims 10000000000 entries": BANNER.replace("coordinate", "array") + "100000 100000\n1\n",
    "too large: int32": CLEAN.replace("2 3 2", "2 3000000000 2"),
    "line 3, '2 -3 2': should give rows": CLEAN.replace("2 3 2", "2 -3 2"),
    "line 5, '1 1 2,5'": CLEAN.replace("2.5", "2,5"),
    "line 5, '1.5 1 2.5'": CLEAN.replace("1 1", "1.5 1"),
    "line 5, '1 1 2.5 7'": CLEAN.replace("2.5", "2.5 7"),
    "line 5, .* one integer .* write real": CLEAN.replace("real", "integer"),
    "line 6, '0 1 2.5': row index .* count from 1": CLEAN.replace("1 1", "\n0 1"),
    "line 5, '1 4 2.5': column index": CLEAN.replace("1 1", "1 4"),
    "line 5, '-1 1 2.5'": CLEAN.replace("1 1", "-1 1"),
    "not square": CLEAN.replace("general", "symmetric"),
    "does not fit in float32": CLEAN.replace("e2", "e200"),
    "gzip stream is truncated": gzip.compress(CLEAN.encode())[:-9],
    "bzip2 stream is truncated": bz2.compress(CLEAN.encode())[:-9],
    "archive is truncated": npz(**CSR)[:-30],
    "no valid file": npz(x=[1]),
    "allow_pickle=False": npz(**CSR | {"data": np.array([None])}),
    "indptr must not decrease": npz(**CSR | {"indptr": [0, 10**6, 1]}),
    "too large for float64": CLEAN.replace("e2", "e400"),
    r"indices\[0\] is 0.9": npz(**CSR | {"indices": [0.9]}),
    "indices holds 4294967297": npz(**CSR | {"indices": [2**32 + 1]}),
    "indptr ends at 0": npz(**CSR | {"indptr": [0, 0, 0]}),
    "no valid file from": npz(**CSR | {"format": 3}),
    "index 7": npz(**CSR | {"indices": [7]}),
    "Block column 1073741824": npz(
        format="bsr", shape=(1, 4), data=np.ones((1, 1, 4)), indices=[2**30], indptr=[0, 1]
    ),
    "too large for float64.": CLEAN.replace("e2", "e400").replace("2.5", "inf"),
    "line 5, '1 1 x'": CLEAN.replace("2.5", "x").replace("\n", "\r\n"),
}


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("message", FAULTS)
def test_a_damaged_file_is_named_with_its_fault(message, tmp_path):
    with pytest.raises(ValueError, match=f"m.mtx: .*{message}"):
        load(tmp_path, FAULTS[message])


def matrix(tmp_path, kind, *lines):
    return load(tmp_path, "\n".join([f"%%MatrixMarket matrix {kind}", *lines]))


MIRRORED = {
    "real symmetric": np.array([[5, 3, -1.5], [3, 0, 2], [-1.5, 2, 1]]),
    "integer symmetric": np.array([[5, 3, -1], [3, 0, 2], [-1, 2, 1]]),
    "real skew-symmetric": np.array([[0, -3, 1.5], [3, 0, -2], [-1.5, 2, 0]]),
    "complex hermitian": np.array([[5, 3 - 1j, 2j], [3 + 1j, 0, 2], [-2j, 2, 1]]),
    "complex symmetric": np.array([[5, 3 - 1j, 2j], [3 - 1j, 0, 2], [2j, 2, 1]]),
    "pattern symmetric": np.array([[1, 1, 1], [1, 0, 1], [1, 1, 0]]),
}


def spelled(kind, value):
    return "" if "pattern" in kind else f"{value.real} {value.imag}" if "complex" in kind else value


@pytest.mark.parametrize("kind", MIRRORED)
@pytest.mark.parametrize(
    "listed",
    [np.ones((3, 3)), np.tri(3), np.tri(3).T, [[1, 1, 1], [1, 1, 0], [0, 1, 1]]],
    ids=["both", "lower", "upper", "mixed"],
)
def test_either_triangle_or_both_give_the_matrix_once(kind, listed, tmp_path):
    full = MIRRORED[kind]
    lines = [f"{i + 1} {j + 1} {spelled(kind, full[i, j])}" for i, j in np.argwhere(full * listed)]
    a = matrix(tmp_path, f"coordinate {kind}", f"3 3 {len(lines)}", *lines)
    assert a.nnz == np.count_nonzero(full)
    np.testing.assert_array_equal(a.to_scipy().toarray(), full)


@pytest.mark.parametrize("kind", [kind for kind in MIRRORED if "pattern" not in kind])
def test_an_array_may_list_both_triangles(kind, tmp_path):
    lines = [str(spelled(kind, value)) for value in MIRRORED[kind].T.flat]
    a = matrix(tmp_path, f"array {kind}", "3 3", *lines)
    np.testing.assert_array_equal(a.to_scipy().toarray(), MIRRORED[kind])


def test_repeats_add_before_the_triangles_are_compared(tmp_path):
    lines = "2 2 3", "2 1 0.1", "1 2 0.3", "2 1 0.2"
    a = matrix(tmp_path, "coordinate real symmetric", *lines)
    assert_close(a.todense(), np.float32([[0, 0.3], [0.3, 0]]))


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("coordinate real symmetric", "3 3 2; 3 2 1; 2 3 1.000001"),
        ("coordinate real skew-symmetric", "3 3 2; 3 2 1; 2 3 1"),
        ("coordinate complex hermitian", "3 3 2; 3 2 1 1; 2 3 1 1"),
        ("coordinate integer symmetric", f"3 3 2; 3 2 {2**60}; 2 3 {2**60 + 1}"),
        ("coordinate pattern symmetric", "3 3 3; 3 2; 2 3; 3 2"),
        ("array real symmetric", "3 3; 1; 1; 1; 1; 1; 2; 1; 3; 1"),
    ],
)
def test_triangles_that_disagree_are_named(kind, lines, tmp_path):
    with pytest.raises(ValueError, match=r"entry \(3, 2\) is .* entry \(2, 3\) is .* general"):
        matrix(tmp_path, kind, *lines.split(";"))


def test_whole_numbers_load_exactly_however_they_are_spelled(tmp_path):
    words = {"3.0": 3, "2e+05": 200_000, "-1.5D1": -15, "+7.": 7, "0e999": 0, "120e-1": 12}
    words |= {"9007199254740993.0": 2**53 + 1, "9.223372036854775807e18": 2**63 - 1}
    lines = [f"1e+05 {k + 1}.0 {word}" for k, word in enumerate(words)]
    with x64():
        a = matrix(tmp_path, "coordinate integer general", "1e+05 8 8.0", *lines)
        b = matrix(tmp_path, "array integer general", "8 1", *words)
    assert a.dtype == b.dtype == np.int64
    assert a.values.tolist() == b.values.tolist() == list(words.values())
    assert a.indices.tolist() == [[99_999, k] for k in range(8)]


@pytest.mark.parametrize("word", ["2.5", "1e-1", "3.0000000000000000001", "nan", "1e999999999"])
def test_another_float_under_an_integer_header_suggests_real(word, tmp_path):
    with pytest.raises(ValueError, match=f"line 5, '2 1 {word}': .* write real"):
        matrix(tmp_path, "coordinate integer general", "2 1 2", "1 1 1.0", "", f"2 1 {word}")


@pytest.mark.parametrize("name", ["a.mtx", "a.MTX.GZ", "a.mtx.bz2", "a.npz"])
@pytest.mark.parametrize(
    "values",
    [
        [1 / 3, 0.0, np.inf, -1e-30],
        [1, 0, -(2**31), 7],
        [1j / 3, 0, 1, 2],
        np.zeros(0),
        np.uint32([2**32 - 1]),
    ],
    ids=["float", "integer", "complex", "empty", "unsigned"],
)
def test_round_trip(name, values, tmp_path):
    a = sparse.make_sparse_tensor([[1, 0], [0, 1], [1, 0], [2, 2]][: len(values)], values, (3, 3))
    sparse.save(tmp_path / name, a)
    b = sparse.load(str(tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (b.shape, b.dtype, b.indices.tolist()) == (a.shape, a.dtype, a.indices.tolist())
    assert b.values.tolist() == a.values.tolist()


@pytest.mark.parametrize("shape", [(4,), (2, 1, 2)])
def test_npz_holds_any_rank(shape, tmp_path):
    a = sparse.from_dense(jnp.arange(4.0).reshape(shape))
    sparse.save(tmp_path / "a.npz", a)
    assert_close(sparse.load(tmp_path / "a.npz"), a)


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "dia", "coo"])
def test_scipys_npz(layout, tmp_path):
    full = np.float32([[0, 1, 2], [3, 0, 0]])
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_matrix(full).asformat(layout))
    assert_close(sparse.load(tmp_path / "a.npz").todense(), full)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    a = load(tmp_path, CLEAN)
    with pytest.raises(ValueError, match="sparse matrix"):
        sparse.save(tmp_path / "m.mtx", sparse.from_dense([1.0]))
    assert (tmp_path / "m.mtx").read_text() == CLEAN
    with pytest.raises(ValueError, match="must end in"):
        sparse.save(tmp_path / "m.csv", a)
    with pytest.raises(FileNotFoundError, match=r"absent.m\.npz"):
        sparse.save(tmp_path / "absent" / "m.npz", a)


def test_public_files(data):
    expected = json.loads((data / "mtx" / "expected_scipy.json").read_text())
    assert len(expected) == 36
    for name, facts in expected.items():
        a = sparse.load(data / name)
        if "abs_sum" in facts:
            assert a.nnz == facts["stored"], name
            want = scipy.io.mmread(data / name, spmatrix=False)
        else:  # its lines end in a bare CR, which SciPy refuses
            text = (data / name).read_bytes().replace(b"\r", b"\n")
            want = scipy.io.mmread(io.BytesIO(text), spmatrix=False)
        want = want.toarray() if scipy.sparse.issparse(want) else want
        np.testing.assert_allclose(
            a.to_scipy().toarray(), want, rtol=1e-6, atol=1e-37, err_msg=name
        )
