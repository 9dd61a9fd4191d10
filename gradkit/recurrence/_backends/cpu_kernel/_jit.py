"""Compile a module for this processor, and call it from a JAX program.

A compiled kernel is entered in a table in the native library, under a digest of its IR. The program
names it only by that digest, and never by an address. JAX lowers a program before it looks into its
persistent cache, so a program from that cache finds its kernels in the table. Kernels stay in
memory until the process ends, since a compiled program may call them at any time.
"""

import functools
import hashlib
import threading
from typing import TYPE_CHECKING, NamedTuple

from gradkit import _native
from gradkit.recurrence._backends.cpu_kernel._function import ENTRY, Module
from gradkit.recurrence._backends.cpu_kernel._loops import Machine

if TYPE_CHECKING:
    from llvmlite import binding

_LOCK = threading.Lock()
_registered: set[str] = set()


class _Compiler(NamedTuple):
    target: "binding.TargetMachine"
    engine: "binding.ExecutionEngine"


def obstacle() -> str | None:
    """The reason that no kernel can be compiled or run in this process, or None."""
    if cause := _native.why_unavailable():
        return f"gradkit's native library is not in use ({cause})"
    with _LOCK:
        compiler = _compiler()
    return compiler if isinstance(compiler, str) else None


def host() -> Machine:
    """This processor's vectors."""
    size = _native.vector_bytes()
    return Machine(size, 32 if size == 64 else 16)


@functools.cache
def _compiler() -> _Compiler | str:
    """LLVM, set up for this processor, or the reason that it cannot be."""
    try:
        from llvmlite import binding

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.check_jit_execution()
        target = binding.Target.from_triple(binding.get_process_triple())
        cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        # An engine takes a target machine for itself.
        ours, its = (target.create_target_machine(cpu, features, opt=2, jit=True) for _ in "12")
        return _Compiler(ours, binding.create_mcjit_compiler(binding.parse_assembly(""), its))
    except (ImportError, OSError, RuntimeError) as error:
        return f"llvmlite cannot be loaded ({error})"


def register(module: Module, tiles: int) -> str:
    """Compiles a module unless that has been done, and returns its key."""
    key = hashlib.sha256(f"{tiles} {module.scratch} {module.text}".encode()).hexdigest()
    with _LOCK:
        if key not in _registered:
            address = _compile(module.text.replace(ENTRY, f"gradkit_{key}"), f"gradkit_{key}")
            _native.register_kernel(key, address, tiles, module.scratch)
            _registered.add(key)
    return key


def _compile(text: str, name: str) -> int:
    from llvmlite import binding

    compiler = _compiler()
    assert isinstance(compiler, _Compiler)
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = compiler.target.triple, str(compiler.target.target_data)
        # The loops are vectorised and unrolled already. It remains to put variables in registers.
        options = binding.create_pipeline_tuning_options(speed_level=1)
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, binding.create_pass_builder(compiler.target, options))
        module.verify()
        code = compiler.target.emit_object(module)
    compiler.engine.add_object_file(binding.ObjectFileRef.from_data(code))
    compiler.engine.finalize_object()
    return compiler.engine.get_function_address(name)
