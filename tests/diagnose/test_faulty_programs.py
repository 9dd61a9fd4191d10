import inspect

import numpy as np
import pytest

import gradkit as gk
from tests.diagnose import faulty


def line_to_blame(make):
    lines, first = inspect.getsourcelines(make)
    (offset,) = [i for i, line in enumerate(lines) if line.endswith("# blame\n")]
    return first + offset


@pytest.mark.parametrize("name", faulty.PROGRAMS)
@pytest.mark.long
def test_blames_the_line_and_step_and_passes_the_mended_form(name):
    make, expected = faulty.PROGRAMS[name]
    found = gk.find_nan(*make(0.0))
    assert (found.file, found.line) == (faulty.__file__, line_to_blame(make)), found
    assert found.source.endswith("# blame")
    assert not np.isfinite(found.value)
    for field, want in {"steps": (), **expected}.items():
        got = getattr(found, field)
        assert want in got if field == "hint" else got == want, (field, found)
    assert gk.find_nan(*make(0.01)) is None
