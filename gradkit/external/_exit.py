"""Let Python exit while a compiled program that calls the host is still running.

Left alone, JAX would wait for the program's end, or abort the process when one of XLA's threads
asks for an interpreter that has gone.
"""

import atexit
import time
from contextlib import suppress

import jax
import numpy as np
from jax import lax

from gradkit.external._threads import owners

# Seconds that an engine has to finish the call that it is in.
_PATIENCE = 2.0


class Gate:
    """Once it is shut, every call from a compiled program fails that program.

    Attributes:
        in_use: Whether any such program has been compiled.
    """

    in_use = is_shut = False

    def shut(self) -> None:
        """Stops the programs that are running or queued, and waits for them."""
        self.is_shut, deadline = True, time.monotonic() + _PATIENCE
        for owner in owners():
            owner.finish(max(deadline - time.monotonic(), 0))
        for device in jax.local_devices() if self.in_use else ():
            with suppress(RuntimeError, ValueError):
                _queued(jax.device_put(np.int32(0), device)).block_until_ready()


@jax.jit
def _queued(x: jax.Array) -> jax.Array:
    """Waits its turn on a device. A program that XLA knows to be cheap would run at once."""
    return lax.while_loop(lambda x: x < 1, lambda x: x + 1, x)


GATE = Gate()
atexit.register(GATE.shut)
