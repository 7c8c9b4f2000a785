"""From LLVM text to an object file or assembly, through the disk cache."""

import collections
import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from accy.backends.cache import cached


@dataclass(frozen=True)
class Machine:
    triple: str
    processor: str
    features: str
    assembly: bool = False

    def compile(self, text: str, optimize: bool = True) -> bytes:
        """Machine code for a module. Glue that runs for nanoseconds is not worth optimizing."""
        key = f"{self} {llvmlite.__version__} {optimize}\n{text}"
        return cached(key, lambda: self._compile(text, optimize))

    def _compile(self, text: str, optimize: bool) -> bytes:
        # A context of its own gives back the module's types and constants along with it.
        with _borrowed(self, optimize) as machine, llvm.create_context() as context:
            header = f'target triple = "{self.triple}"\ntarget datalayout = "{machine.target_data}"\n'
            with llvm.parse_assembly(header + text, context) as module:
                module.verify()  # Code generation aborts the process on bad input.
                if optimize:
                    _tidy(module, machine)
                return _generate(module, machine, self.assembly)


_idle: dict[tuple[Machine, bool], list[llvm.TargetMachine]] = collections.defaultdict(list)


@contextlib.contextmanager
def _borrowed(machine: Machine, optimize: bool) -> Iterator[llvm.TargetMachine]:
    """A code generator serves one thread at a time."""
    idle = _idle[machine, optimize]
    try:
        generator = idle.pop()
    except IndexError:
        generator = _target_machine(machine, optimize)
    yield generator
    idle.append(generator)


def _generate(module: llvm.ModuleRef, machine: llvm.TargetMachine, assembly: bool) -> bytes:
    """Goes round llvmlite's global lock: LLVM lets threads generate code at once, each in its own context."""
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as error:
        code = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, not assembly, error)
        if not code:
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(code), library.LLVMPY_GetBufferSize(code))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(code)


def _target_machine(machine: Machine, optimize: bool) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.processor, machine.features, opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )


def _tidy(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Kernels arrive vectorized and hoisted, so LLVM's full pipeline would only take four times as long."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    with passes, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder:
        passes.run(module, builder)
