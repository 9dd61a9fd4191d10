import codecs
import re
from importlib.util import find_spec

import jax
import pytest

import gradkit as gk
from gradkit.cli import _demo, main
from gradkit.cli._text import read_text

TEXT = "Naïve café, 𝄞 and 中文.\nA second line.\n" * 80


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("", "utf-16-le"), ("", "utf-16-be")]
    + [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")],
    ids=ascii,
)
def test_however_a_text_was_saved(tmp_path, mark, encoding, newline):
    (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "line",
    ["\x1b[31merror\x1b[0m at 12", "+-<>[].,!#", "# coding: latin-1 é", "+/v8 a+AOk- b", "┌─┬─┐"],
    ids=ascii,
)
def test_text_that_is_not_prose_is_read_as_it_is(tmp_path, line, encoding):
    (tmp_path / "text").write_text(f"{line}\n" * 300, encoding)
    assert read_text(tmp_path / "text") == f"{line}\n" * 300


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b"x" * (_demo.LEAST_CHARS - 1), "is too short"),
        ("café ".encode("cp1252") * 1000, "cannot decode .* as UTF-8"),
        ("hello wörld\n".encode("cp1252") * 1000, "cannot decode .* as UTF-8"),
        (TEXT.encode("utf-16")[:-1], "cannot decode .* as UTF-16"),
        (bytes(5000), "cannot decode .* NUL bytes"),
        ("folder", "cannot read"),
    ],
    ids=[
        "missing",
        "empty",
        "only a mark",
        "short",
        "cp1252",
        "German",
        "cut off",
        "binary",
        "folder",
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, capsys, content, cause):
    path = tmp_path / "input"
    if content == "folder":
        path.mkdir()
    elif content is not None:
        path.write_bytes(content)
    assert main(["demo", "--text", str(path), "--out", str(tmp_path / "out")]) == 1
    out, err = capsys.readouterr()
    assert re.fullmatch(f"gradkit: .*{cause}.*\n", err) and str(path) in err
    assert not out and not (tmp_path / "out").exists()


@pytest.mark.long
def test_the_demo_learns_the_shortest_text(tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT[: _demo.LEAST_CHARS], "utf-16")
    assert (
        main(["demo", "--text", str(tmp_path / "text"), "--steps", "25", "--out", str(tmp_path)])
        == 0
    )
    out = capsys.readouterr().out
    assert float(re.search(r"Held-out loss: (\S+)", out)[1]) < 0.5
    assert "characters per second" in out and "second line" in out
    assert (tmp_path / "loss.png").exists() == bool(find_spec("matplotlib"))


@pytest.mark.slow
def test_the_demo_reaches_its_target_on_shakespeare(data, tmp_path, capsys):
    text = data / "tinyshakespeare.txt"
    assert main(["demo", "--text", str(text), "--steps", "500", "--out", str(tmp_path)]) == 0
    assert float(re.search(r"Held-out loss: (\S+)", capsys.readouterr().out)[1]) <= 1.70


def test_steps_must_be_positive(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--steps", "0"])
    assert "at least 1" in capsys.readouterr().err


def test_rules_and_info(capsys):
    assert main(["rules"]) == main(["info"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in [*gk.registry(), jax.__version__, jax.default_backend()])
