"""Compiles LLVM IR, loads the code into this process and registers it as an FFI handler."""

import ctypes
import functools
import threading

import jax
from llvmlite import binding

from jaxlayers._codegen import runtime
from jaxlayers._codegen.cpu_info import CpuInfo

_lock = threading.Lock()
_registered_names: set[str] = set()


@functools.cache
def _create_target_machine(triple: str, model: str, features: str) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(model, features, opt=1, jit=True)


def get_target_machine(cpu: CpuInfo) -> binding.TargetMachine:
    return _create_target_machine(cpu.triple, cpu.model, cpu.features)


def optimize_module(llvm_ir: str, cpu: CpuInfo) -> binding.ModuleRef:
    """Parses `llvm_ir` and runs a few passes. Kernels are already vectorised and unrolled, so they need no more."""
    module, target = binding.parse_assembly(llvm_ir, binding.create_context()), get_target_machine(cpu)
    module.triple, module.data_layout = cpu.triple, str(target.target_data)
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, binding.create_pass_builder(target, binding.create_pipeline_tuning_options()))
    return module


@functools.cache
def _create_engine(triple: str, model: str, features: str) -> binding.ExecutionEngine:
    """Creates the engine that holds the runtime and all kernels. It unloads none, since XLA unregisters no handler."""
    target = binding.Target.from_triple(triple).create_target_machine(model, features, jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(str(runtime.build_runtime_module())), target)


def load_function(symbol: str, llvm_ir: str, function_name: str, cpu: CpuInfo) -> int:
    """Compiles `llvm_ir`, exports its function `function_name` as the unique `symbol`, and returns its address."""
    with optimize_module(llvm_ir, cpu) as module:
        module.get_function(function_name).name = symbol
        object_file = binding.ObjectFileRef.from_data(get_target_machine(cpu).emit_object(module))
    engine = _create_engine(cpu.triple, cpu.model, cpu.features)
    engine.add_object_file(object_file)
    engine.finalize_object()
    return engine.get_function_address(symbol)


def register_handler(symbol: str, llvm_ir: str, function_name: str, cpu: CpuInfo) -> None:
    with _lock:
        if symbol not in _registered_names:
            address = load_function(symbol, llvm_ir, function_name, cpu)
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
            jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(handler), platform="cpu")
            _registered_names.add(symbol)
