"""A checkpoint that is not as it was saved gives the right result or an error that says so."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradkit as gk
from gradkit.train import _checksums
from tests.train import runs
from tests.train.runs import assert_same, contents, names

pytest.importorskip("orbax.checkpoint")

MESH = Mesh(jax.devices("cpu")[:2], ("data",))
W = np.random.default_rng(0).standard_normal((50, 40)).astype("f4")


def fit(folder, w=W, steps=2, **options):
    def loss(w, target):
        return ((w - target) ** 2).mean(), w.max()

    options |= {"has_aux": True, "progress": False, "checkpoint_dir": folder, "checkpoint_every": 1}
    return gk.fit(loss, w, optax.sgd(0.1), [0.0] * steps, **options)


def flipped(data, at, bit=16):
    return data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :]


def flip_in_the_weights(checkpoint):
    """The copy that is read is the largest file. Random numbers are stored much as they are."""
    file = max(contents(checkpoint), key=lambda path: path.stat().st_size)
    file.write_bytes(flipped(file.read_bytes(), file.stat().st_size // 2))


def reference_checksum(array):
    """The formula of docs/checkpoints.md, in Python's integers."""
    data, width, total = array.tobytes(), min(array.itemsize, 8), 0
    for i, at in enumerate(range(0, len(data), width), 1):
        z = (int.from_bytes(data[at : at + width], "little") + i * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        total += z ^ z >> 31
    return f"{array.dtype}{list(array.shape)} {total % 2**64:016x}"


@pytest.mark.parametrize("dtype", "bool int8 bfloat16 float32 complex64 complex128".split())
def test_the_checksum_is_the_documented_one_in_any_layout(dtype, monkeypatch):
    monkeypatch.setattr(_checksums, "_BLOCK", 7)
    x = (W[:6, :20] * (9 + 1j if "complex" in dtype else 9)).reshape(6, 2, 10).astype(dtype)
    layouts = [x, np.asfortranarray(x), x[0, 0, 0, ...]]
    if dtype != "complex128":
        specs = P(), P("data"), P(None, "data"), P(None, None, "data")
        layouts += [jax.device_put(x, NamedSharding(MESH, spec)) for spec in specs]
    for array in layouts:
        assert _checksums.array_checksums({"x": array})["x"] == reference_checksum(np.array(array))


def test_a_flipped_bit_is_named_and_the_older_checkpoint_takes_over(tmp_path):
    folder, unbroken = tmp_path / "run", fit(tmp_path / "unbroken", steps=3)
    fit(folder)
    flip_in_the_weights(folder / "fit_2")
    before = contents(folder)
    with pytest.raises(ValueError, match=r"fit_2 is damaged.*from step 1.*checksum.* params\."):
        fit(folder, steps=3)
    assert contents(folder) == before
    (folder / "fit_2").rename(tmp_path / "aside")
    assert_same(fit(folder, np.zeros_like(W), steps=3), unbroken)


def test_sharded_arrays_are_checked_in_another_layout(tmp_path):
    columns, rows = (
        jax.device_put(W, NamedSharding(MESH, s)) for s in (P(None, "data"), P("data"))
    )
    saved = fit(tmp_path, columns, mesh=MESH)
    layouts = [{"w": W}, {"w": W, "mesh": MESH}, {"w": rows, "mesh": MESH}]
    for layout in layouts:
        assert_same(fit(tmp_path, **layout), saved)
    flip_in_the_weights(tmp_path / "fit_2")
    for layout in layouts:
        with pytest.raises(ValueError, match="checksum does not match for params"):
            fit(tmp_path, **layout)


def test_replicas_that_differ_are_no_damage(tmp_path):
    def loss(w, carry, x):
        own = jax.shard_map(
            jnp.ravel, mesh=MESH, in_specs=P("data"), out_specs=P(), check_vma=False
        )
        return w**2, own(x)

    options = {"carry": jnp.zeros(40), "mesh": MESH, "checkpoint_dir": tmp_path, "progress": False}
    first, again = (gk.fit(loss, 1.0, optax.sgd(0.1), [W[:2]], **options) for _ in range(2))
    np.testing.assert_array_equal([shard.data for shard in first.carry.addressable_shards], W[:2])
    np.testing.assert_array_equal(again.carry, W[0])


def test_narrow_and_non_finite_entries_are_no_damage(tmp_path):
    kinds = jnp.int4, jnp.float4_e2m1fn, jnp.float8_e4m3fn, jnp.float16, jnp.bool
    carry = [jnp.array([-3, 0, 2]).astype(kind) for kind in kinds]
    carry.append(jnp.array([np.nan, -np.nan, -np.inf, -0.0], jnp.bfloat16))
    options = {"carry": carry, "checkpoint_dir": tmp_path, "progress": False}
    for _ in range(2):
        result = gk.fit(lambda w, c, x: (w * x, c), 1.0, optax.sgd(0.1), [1.0], **options)
    for got, want in zip(result.carry, carry, strict=True):
        np.testing.assert_array_equal(np.float32(got), np.float32(want))


@pytest.mark.long
def test_every_flipped_bit_of_the_record_is_refused(tmp_path):
    """The record is read before anything is compiled, so all its bytes can be tried."""
    fit(tmp_path, steps=1)
    file = tmp_path / "fit_1" / "record" / "metadata"
    good = file.read_bytes()
    edits = [flipped(good, at, 1 << at % 8) for at in range(len(good))]
    edits += [good.replace(b'"version": 3', b'"version": %d' % n) for n in (0, 1, 2, 4)]
    for edit in edits:
        file.write_bytes(edit)
        with pytest.raises(ValueError, match=r"is damaged.*[Mm]ove it away"):
            fit(tmp_path, steps=1)


@pytest.mark.slow
def test_damage_to_any_file(tmp_path):
    good, refused = fit(tmp_path), 0
    for file, data in contents(tmp_path / "fit_2").items():
        for edit in (flipped(data, len(data) // 2), data[: len(data) // 2], None):
            file.unlink() if edit is None else file.write_bytes(edit)
            before = contents(tmp_path)
            try:
                resumed = fit(tmp_path, np.zeros_like(W))
            except ValueError as error:
                assert "damaged" in str(error) and "Move it away" in str(error)
                refused += 1
            else:
                assert_same(resumed, good)
            assert contents(tmp_path) == before
        file.write_bytes(data)
    assert refused >= 12  # the record, the tree's metadata, the index and the weights


def test_arrays_of_another_checkpoint_are_refused(tmp_path):
    fit(tmp_path)
    shutil.rmtree(tmp_path / "fit_2" / "arrays")
    shutil.copytree(tmp_path / "fit_1" / "arrays", tmp_path / "fit_2" / "arrays")
    with pytest.raises(ValueError, match="checksum does not match for params, aux, losses"):
        fit(tmp_path)


@pytest.mark.parametrize(("old", "new"), [('"carry", "key"', '"carrx", "key"'), ("6]]", "7]]")])
def test_a_damaged_record_of_version_1(tmp_path, old, new):
    shutil.copytree(Path(__file__).parent / "checkpoints/version_1", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "fit_6" / "record" / "metadata"
    assert json.loads(file.read_text())["version"] == 1
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"is damaged.*start again.*lacks the array"):
        runs.fit(runs.batches(), checkpoint_dir=tmp_path)
    assert names(tmp_path) == ["fit_6"]
