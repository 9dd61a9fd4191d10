"""Imports go one way, and reach only JAX's public modules."""

import ast
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import gradkit as gk

ROOT = Path(gk.__file__).parent
LAYERS = [
    {"_jaxpr", "_native"},
    {"rules"},
    {"diagnose", "external", "recurrence", "sparse", "surrogate"},
    {"analog", "nn", "train"},
    {"cli"},
]
LEVEL = {package: level for level, layer in enumerate(LAYERS) for package in layer}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "package", sorted({path.stem for path in ROOT.iterdir() if path.name[:2] != "__"} - {"py"})
)
def test_imports(package):
    for path in [*(ROOT / package).rglob("*.py"), *ROOT.glob(f"{package}.py")]:
        for name in imports(path):
            top, *rest = name.split(".")
            if top == "gradkit":
                # The package as a whole holds everything below the command.
                level = LEVEL[rest[0]] if rest else LEVEL["cli"] - 1
                assert rest[:1] == [package] or level < LEVEL[package], f"{path} imports {name}"
            elif top in ("jax", "jaxlib"):
                assert not any(part.startswith("_") for part in rest), f"{path} imports {name}"


def test_the_version_is_the_distributions():
    assert gk.__version__ == metadata.version("gradkit")


def test_importing_loads_no_extra_and_starts_no_backend():
    program = (
        "import sys, jax, gradkit.cli;"
        "assert not {'matplotlib', 'torch', 'flax', 'equinox'} & set(sys.modules);"
        "jax.config.update('jax_num_cpu_devices', 3)"  # an error once a backend has started
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT.parent).returncode == 0
