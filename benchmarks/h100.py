"""Compile for an NVIDIA H100 on a machine without a GPU, and count what the program would launch.

XLA's own GPU compiler runs, without autotuning, from a description of the card. Nothing is
executed, so the results are facts about the program and are not timings. It needs the packages of
`make test-h100`.
"""

import re
import time
from collections import Counter
from dataclasses import dataclass
from functools import cache

import jax
from jax.experimental import topologies

# The SXM card's figures, in the fields of XLA's GpuTargetConfigProto.
CARD = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "shared_memory_per_core": 233472,
    "shared_memory_per_block_optin": 232448,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 52428800,
    "device_memory_size": 84942979072,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "cuda_compute_capability": "{ major: 9 }",
}
NO_LAUNCH = "after-all bitcast constant get-tuple-element opt-barrier parameter tuple".split()


@dataclass(frozen=True)
class Count:
    """What one call of a compiled program does.

    Attributes:
        kinds: How many kernels and copies of each kind it launches. A conditional counts as its
            longest branch.
        open_loops: How many times it enters a loop whose length depends on the data. The body of
            such a loop counts once.
        megabytes: Its temporary memory.
        text: The compiled HLO.
    """

    kinds: Counter
    open_loops: int
    megabytes: float
    compile_seconds: float
    text: str

    @property
    def launches(self):
        return self.kinds.total()


@cache
def devices(count=1):
    """So many H100s in one host. Programs can be compiled for them, but not run."""
    card = " ".join(f"{name}: {value}" for name, value in CARD.items())
    config = (
        f'gpu_device_info {{ {card} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=shape
    ).devices


def count(fn, *args, shardings=None):
    """Compiles `fn` for arguments of these shapes, on one card or with one sharding for each."""
    shardings = shardings or [jax.sharding.SingleDeviceSharding(devices()[0])] * len(args)

    def placed(tree, sharding):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    started = time.perf_counter()
    compiled = jax.jit(fn).lower(*map(placed, args, shardings)).compile()
    seconds, text = time.perf_counter() - started, compiled.as_text()
    kinds = launches_in(text)
    open_loops = kinds.pop("open loop", 0)
    megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
    return Count(kinds, open_loops, megabytes, seconds, text)


def launches_in(text):
    """The instructions of an HLO module that launch something, by kind, and its open loops."""
    computations = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def in_computation(name):
        return sum(map(in_instruction, computations[name].splitlines()), Counter())

    def in_instruction(line):
        found = re.search(r" = .*?\s([a-z][a-z-]*)\((?:%|\)|\d|[-{a-z])", line)
        kind = found[1] if found else "constant"
        if kind == "while":
            body = in_computation(re.search(r"body=%([^\s,]+)", line)[1])
            if trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
                return Counter({name: n * int(trips[1]) for name, n in body.items()})
            return body + Counter(["open loop"])
        if kind in ("call", "conditional"):
            named = (name for name in re.findall(r"%([^\s,})]+)", line) if name in computations)
            return max(map(in_computation, named), key=Counter.total)
        if kind == "custom-call":
            return Counter(re.findall(r'custom_call_target="([^"]+)"', line))
        return Counter([] if kind in NO_LAUNCH or kind.endswith("-done") else [kind])

    return in_computation(re.search(r"^ENTRY %(\S+)", text, re.M)[1])
