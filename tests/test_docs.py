"""The README, the manual and the notebooks' first cell do what they say.

The examples run in a process of their own, with one device and JAX's default settings, as they do
for a reader. conftest.py gives this process two devices and stricter settings. One process serves
all pages, since importing JAX takes longer than most of them do.
"""

import io
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradkit as gk
from gradkit import external, sparse
from tests.suites import PEERS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def examples(page):
    """A page's `python` blocks as one script. A block marked `py` is not run."""
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8")))


def peers_of(page):
    return [name for name in re.findall(r"(?m)^import (\w+)", examples(page)) if name in PEERS]


def run_script(path):
    """The lines that a script itself prints, without the banners of the libraries it uses."""
    warnings.filterwarnings("error", category=DeprecationWarning, module="gradkit")
    output = io.StringIO()
    runpy.run_path(path, {"print": partial(print, file=output)}, "__main__")
    return output.getvalue().splitlines()


@pytest.fixture(scope="module")
def run_as_reader(tmp_path_factory):
    """A function that runs code in the reader's process, and returns the lines that it prints."""

    def run(code):
        script = tmp_path_factory.mktemp("examples") / "page.py"  # Warp reads its kernels' source
        script.write_text(code, "utf-8")
        return process.submit(run_script, str(script)).result()

    setting = re.compile(r"XLA_FLAGS|JAX_(?!\w*CACHE)")
    environment = {name: value for name, value in os.environ.items() if not setting.match(name)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, environment | {"JAX_PLATFORMS": "cpu"}, clear=True):
            run("")  # the first task starts the process
        yield run


def test_examples_get_one_device_and_default_settings(run_as_reader):
    code = "import jax; print(jax.device_count(), jax.config.jax_numpy_rank_promotion)"
    assert run_as_reader(code) == ["1 allow"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.peers] if peers_of(page) else [])
        for page in filter(examples, PAGES)
    ],
)
@pytest.mark.long
def test_examples(page, run_as_reader):
    code = examples(page)
    for name in peers_of(page) + ["orbax.checkpoint"] * ("checkpoint_dir" in code):
        pytest.importorskip(name)
    promised = re.findall(r"(?m)^ *print\(.*\)  # (.*)$", code)
    assert promised
    assert run_as_reader(code) == promised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    """Links work in the repository. `make docs` checks them on the site."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def mistakes():
    """For each message that the FAQ quotes, a call that gives it."""

    def identity(x, out, dout):
        return (dout,)

    def with_rule(rule, fn=lambda x: 2 * x):
        return gk.op(fn, name=f"line_{fn.__code__.co_firstlineno}").with_bprop(rule)

    def scan(step=lambda h, x: (h + x, h), **options):
        return gk.scan(step, jnp.zeros(2), jnp.ones((3, 2)), **options)

    def noisy(h, x):
        return h * jax.lax.rng_uniform(0.0, 1.0, ()), None

    def doubling(loop, two):
        return jax.grad(lambda x: loop(lambda x: x < 5, lambda x: x * two(), x))(1.0)

    def fit(params, batches, optimizer=None, **options):
        optimizer = optimizer or optax.sgd(0.1)
        return gk.fit(lambda w, x, *_: w * x, params, optimizer, batches, progress=False, **options)

    def fit_twice(key):
        first = fit(1.0, [1.0], key=key)
        return fit(first.params, [1.0], key=key, opt_state=first.opt_state)

    def row_grad(loss):
        return sparse.value_and_row_grad(loss)(table)[1]

    def refuse(x):
        raise ValueError

    @gk.op
    def scale(x, *, factor=2.0):
        return factor * x

    fixed, dynamic = sparse.from_dense(np.eye(2)), sparse.DynamicTensor([[0, 1]], [1.0], (2, 2))
    table, ids, adam = jnp.ones((5, 2)), jnp.array([1]), optax.adam(0.1)
    sin = external.function(np.sin, lambda x, out, dout: (dout * np.cos(x),))
    clip = gk.forward_mode(lambda x: gk.surrogate.clip_gradient(x, 1.0))
    grad, jacfwd, relu = jax.grad, jax.jacfwd, {jax.nn.relu: identity}
    return {
        "has no backward rule": lambda: grad(scale)(1.0),
        "must return a tuple": lambda: grad(with_rule(lambda x, out, dout: dout))(1.0),
        "must accept (x, out, dout)": lambda: grad(with_rule(lambda x, dout: (dout,)))(1.0),
        "sum over the broadcast axes": lambda: grad(with_rule(lambda x, out, dout: (table,)))(1.0),
        "closes over a value that is being differentiated": lambda: grad(
            lambda w: with_rule(identity, lambda x: w * x)(w)
        )(1.0),
        "is being transposed": lambda: jax.linear_transpose(
            with_rule(identity).with_bprop(identity, surrogate=False), 1.0
        )(1.0),
        "is a static attribute": lambda: jax.jit(lambda x: scale(x, factor=x))(1.0),
        "is already registered": lambda: gk.op(refuse, name="scale"),
        "cannot be changed in place": lambda: gk.nn.relu.def_bprop(identity),
        "no forward rule": lambda: jacfwd(with_rule(identity))(1.0),
        "has no transpose": lambda: jacfwd(clip)(1.0),
        "does not occur in": lambda: gk.override(gk.nn.relu, relu)(1.0),
        "cannot be overridden": lambda: gk.override(jax.nn.gelu, {jax.nn.gelu: identity})(1.0),
        "keeps its own rule": lambda: gk.override(grad(lambda x: jax.nn.relu(x)), relu)(1.0),
        "mask must be boolean": lambda: scan(mask=jnp.ones(3)),
        "with time first": lambda: scan(mask=jnp.ones((2, 3), bool)),
        "rows must be independent": lambda: scan(
            lambda h, x: (h, x.mean()), mask=jnp.ones((3, 2), bool)
        ),
        "Make it static": lambda: jax.jit(lambda k: scan(truncate=k))(2),
        "checkpoint is ignored": lambda: scan(noisy, checkpoint=2),
        "cannot run any part of this loop": lambda: scan(
            lambda h, x: (jnp.sin(h[::-1]) * h + x, h), method="parallel"
        ),
        "does not work for lax.while_loop": lambda: doubling(jax.lax.while_loop, lambda: 2),
        "runs its steps again": lambda: doubling(gk.while_loop, lambda: noisy(1, 0)[0] + 2),
        "cannot be run again": lambda: doubling(gk.while_loop, lambda: jax.new_ref(2.0)[...]),
        "found no lax.scan": lambda: gk.replace_scans(jnp.sin, truncate=2)(1.0),
        "requires ndarray or scalar arguments": lambda: jnp.tanh(fixed),
        "grad requires real- or complex-valued inputs": lambda: grad(lambda A: A.sum())(dynamic),
        "float0": lambda: jax.jit(adam.update)(
            grad(lambda A: A.sum(), allow_int=True)(dynamic), adam.init(dynamic)
        ),
        "singular to working precision": lambda: sparse.solve(
            sparse.from_dense([[0.1, 0.3], [0.7, 2.1]]), np.ones(2)
        ),
        "A @ B needs both patterns": lambda: fixed @ dynamic,
        "but the array is traced": lambda: jax.jit(sparse.from_dense)(table),
        "also read as a whole": lambda: row_grad(lambda t: (t[ids] @ t.T).sum()),
        "RowTensor": lambda: adam.update(row_grad(lambda t: t[ids].sum()), adam.init(table)),
        "Training stopped at step": lambda: fit(1.0, [np.nan]),
        "There is nothing to train": lambda: fit(1, [1.0]),
        "holds arrays but is no pytree": lambda: fit(SimpleNamespace(w=table), [1.0]),
        "one gradient for each example": lambda: fit(1.0, [1.0], optax.contrib.dpsgd(1, 1, 1, 0)),
        "repeats the random numbers": lambda: fit_twice(jax.random.key(0)),
        "ran out of batches": lambda: fit(1.0, [1.0], steps=2),
        "took no step": lambda: fit(1.0, []),
        "pass out_like": lambda: jax.jit(external.function(refuse, identity))(1.0),
        "needs a jvp": lambda: jacfwd(sin)(1.0),
        "only first derivatives": lambda: grad(grad(sin))(1.0),
    }


def test_the_faq_quotes_real_messages():
    section = (ROOT / "docs/faq.md").read_text("utf-8").partition("\n## Errors and warnings\n")[2]
    first_cells = " ".join(re.findall(r"(?m)^\|(.*?)\|", section))
    calls = mistakes()
    assert set(re.findall(r"`(.*?)`", first_cells)) == set(calls)
    for words, call in calls.items():
        with warnings.catch_warnings(), pytest.raises(Exception, match=re.escape(words)):
            warnings.simplefilter("error", UserWarning)
            call()


def first_cell(notebook):
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.fixture
def pip(monkeypatch):
    """Stands in for pip, on a machine that has every package but those in `pip.missing`."""
    run = mock.Mock(return_value=mock.Mock(returncode=0), missing={"gradkit"})
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(metadata, "distributions", lambda name: [name not in run.missing])
    return run


def run_first_cell(url):
    exec(first_cell(NOTEBOOKS[0]).replace('""  # @param', f"{url!r}  # @param"), {})


def test_all_notebooks_have_one_first_cell():
    assert len({re.sub(r"(?m)^NEEDS = .*", "", first_cell(path)) for path in NOTEBOOKS}) == 1


def test_a_notebook_installs_only_what_is_missing(pip):
    pip.missing = set()
    run_first_cell("")
    pip.assert_not_called()
    pip.missing = {"matplotlib"}
    run_first_cell("")
    assert pip.call_args.args[0][-2:] == ["--quiet", "matplotlib"]


@pytest.mark.parametrize("url", ["", "gradkit"])
def test_a_notebook_asks_for_the_url_in_one_line(pip, url):
    with pytest.raises(Exception, match="git URL") as error:
        run_first_cell(url)
    assert error.value._render_traceback_() == str(error.value).splitlines()[:1]
    pip.assert_not_called()


@pytest.mark.parametrize(
    ("url", "argument"),
    [
        ("file:///my repos/R&D ", "git+file:///my repos/R&D"),
        ("git+file:///repo@v1", "git+file:///repo@v1"),
        (str(ROOT), str(ROOT.resolve())),
    ],
    ids=["url", "pip's form", "checkout"],
)
def test_a_notebook_gives_pip_the_url_as_one_argument(pip, url, argument):
    run_first_cell(url)
    command = [sys.executable, "-m", "pip", "install", "--quiet", argument]
    pip.assert_called_once_with(command, capture_output=True, text=True)


def test_a_notebook_shows_why_pip_failed(pip):
    pip.return_value = mock.Mock(returncode=1, stderr="no such repository")
    with pytest.raises(Exception, match="no such repository"):
        run_first_cell("file:///missing")


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem[:2])
def test_a_notebook_shows_no_local_path(notebook):
    assert not re.findall(r"(?<![\w/+])/(?:home|root|tmp|work|Users)/", notebook.read_text("utf-8"))
