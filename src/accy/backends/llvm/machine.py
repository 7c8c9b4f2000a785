"""From LLVM text to an object file or assembly, through the disk cache."""

import functools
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
        machine = _target_machine(self, optimize)
        header = f'target triple = "{self.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        # A context of its own gives back the module's types and constants along with it.
        with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
            module.verify()  # Code generation aborts the process on bad input.
            if optimize:
                _tidy(module, machine)
            return machine.emit_assembly(module).encode() if self.assembly else machine.emit_object(module)


@functools.cache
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
