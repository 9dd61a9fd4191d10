import os

import jax
import pytest

from gradkit import _native


@pytest.fixture(scope="module", params=["native", "portable"])
def path(request):
    """Runs a test on the native kernels and on the portable code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADKIT_NATIVE", "1" if request.param == "native" else "0")
        if request.param == "native":
            if jax.default_backend() != "cpu":
                pytest.skip("the native kernels are for CPUs")
            if (reason := _native.describe()).startswith("none"):
                pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
        jax.clear_caches()
        yield request.param
    jax.clear_caches()
