"""The option `--suite`, which splits the tests into those that need a peer and all others.

A peer is a large library that tests compare against or drive, such as PyTorch or MuJoCo. A test
imports one with `pytest.importorskip`. It gets the marker `peers` if that call stands at the top of
its file, in the test or in one of its fixtures, or if its case is named after a peer, as
`test_it[flax_model]` is. Any other test that needs a peer must be given the marker by hand.

The markers follow from the source alone, so both suites agree on them whatever is installed. So
that no test can drop out of both, `pytest.importorskip` is replaced by a stricter one: it fails a
test that asks for a peer without the marker, and under `--suite` it fails in place of skipping.
"""

import functools
import inspect
import re

import pytest

PEERS = """asdex diffrax dynamax equinox flax grain lineax mujoco optimistix quadrants rlax taichi
torch warp""".split()
# Neither suite installs Taichi, whose fork Quadrants runs the same tests. Windows has no fcntl.
MAY_BE_MISSING = ("fcntl", "taichi")

_NAMES = "|".join(PEERS)
_IMPORT = rf"""importorskip\(\s*["'](?:{_NAMES})\b"""


def pytest_addoption(parser):
    parser.getgroup("gradkit").addoption(
        "--suite",
        choices=["core", "peers"],
        help="run only the tests that need no peer library, or only those that need one",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "peers: needs PyTorch, Flax, Equinox or an engine")
    suites, patch = Suites(config.option.suite), pytest.MonkeyPatch()
    config.pluginmanager.register(suites)
    patch.setattr(pytest, "importorskip", suites.importorskip)
    config.add_cleanup(patch.undo)


class Suites:
    """Marks and selects the tests of `suite`, which is "core", "peers", or None for both."""

    def __init__(self, suite):
        self._suite, self._importorskip = suite, pytest.importorskip
        self._may_import_peers = False  # whether the file or test in progress has the marker

    def importorskip(self, name, *args, **kwargs):
        __tracebackhide__ = True
        package = name.partition(".")[0]
        if package in PEERS and not self._may_import_peers:
            pytest.fail(
                f"This test needs {package}, but `make test-peers` would not select it. Mark it "
                "with @pytest.mark.peers. Outside a test, call importorskip at the top of the file."
            )
        try:
            return self._importorskip(name, *args, **kwargs)
        except pytest.skip.Exception as skip:
            if self._suite is None or package in MAY_BE_MISSING:
                raise
            pytest.fail(f"The {self._suite} suite needs {package} to be installed: {skip}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector):
        """Keeps the core suite from importing a file that needs a peer at its top."""
        self._may_import_peers = _file_needs_peers(collector.path)
        if self._suite == "core" and self._may_import_peers:
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    def pytest_itemcollected(self, item):
        if _needs_peers(item):
            item.add_marker("peers")

    def pytest_collection_modifyitems(self, config, items):
        if self._suite is not None:
            by_suite = {"core": [], "peers": []}
            for item in items:
                by_suite["peers" if item.get_closest_marker("peers") else "core"].append(item)
            items[:] = by_suite.pop(self._suite)
            config.hook.pytest_deselected(items=by_suite.popitem()[1])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        self._may_import_peers = item.get_closest_marker("peers") is not None


def _needs_peers(item):
    if not isinstance(item, pytest.Function):
        return False
    case = item.name.partition("[")[2]
    fixtures = [found[-1].func for found in item._fixtureinfo.name2fixturedefs.values()]
    return bool(
        _file_needs_peers(item.path)
        or re.search(rf"(?<![a-z])(?:{_NAMES})(?![a-z])", case)
        or any(map(_function_needs_peers, [item.function, *fixtures]))
    )


@functools.cache
def _file_needs_peers(path):
    if not (path.name.startswith("test_") and path.suffix == ".py"):
        return False
    return bool(re.search(rf"^(?![\s#]).*{_IMPORT}", path.read_text("utf-8"), re.MULTILINE))


@functools.cache
def _function_needs_peers(function):
    return bool(re.search(_IMPORT, inspect.getsource(function)))
