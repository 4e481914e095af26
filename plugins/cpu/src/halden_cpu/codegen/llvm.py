"""Runs LLVM, which is imported at the first compile: a start from the cache never loads it.

Only a private context and the code generator are used. No global option is set and no JIT is made,
so other users of llvmlite in the process, such as Numba, are not affected.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from halden.backend import CompileError, DriverUnavailableError, guard_lock
from halden_cpu.codegen import ternary
from halden_cpu.targets import Target

#: Lines of IR past which LLVM does less. In full it takes over 0.15 ms a line, and cannot be
#: interrupted. A few passes save two fifths of that, and the quick code generator most of the rest.
_FEW_PASSES_LINES = 10_000
_QUICK_CODE_LINES = 60_000

#: Taken last. A fork waits for it, or the child would inherit LLVM in the middle of a compile.
_lock = guard_lock(threading.RLock())
if hasattr(os, "register_at_fork"):  # Windows runs none of this code, but can compile bundles.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def version() -> str:
    try:
        import llvmlite
    except ImportError as error:
        raise DriverUnavailableError(f"{error}; run `pip install llvmlite`") from error
    return str(llvmlite.__version__)


@functools.cache
def _binding() -> Any:
    try:
        from llvmlite import binding
    except (ImportError, OSError) as error:
        raise DriverUnavailableError(f"llvmlite does not load ({error}); reinstall it") from error
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@contextmanager
def _optimised(
    text: str, target: Target, vectorise: bool, fenced: bool = False
) -> Iterator[tuple[Any, Any]]:
    # Everything is closed here, in order: a collector would dispose of it in any order.
    with _lock, ExitStack() as opened:
        llvm, keep = _binding(), opened.enter_context
        # The linker in `halden_cpu.elf` reads ELF, whatever the system is.
        triple = f"{target.architecture}-unknown-linux-gnu"
        lines = text.count("\n")
        level = 0 if lines > _QUICK_CODE_LINES else 2
        machine = keep(
            llvm.Target.from_triple(triple).create_target_machine(
                cpu=target.cpu, features=target.features, opt=level, reloc="pic", codemodel="small"
            )
        )
        layout = keep(machine.target_data)
        header = f'target triple = "{triple}"\ntarget datalayout = "{layout}"\n'
        try:
            module = keep(llvm.parse_assembly(header + text, keep(llvm.create_context())))
            module.verify()
        except RuntimeError as error:
            message = "LLVM refused the generated code, which is a bug in halden-cpu"
            raise CompileError(f"{message}: {error}", log=str(error)) from None
        options = keep(llvm.create_pipeline_tuning_options(speed_level=2))
        options.loop_vectorization = options.loop_interleaving = vectorise
        options.slp_vectorization = False
        passes = keep(llvm.create_pass_builder(machine, options))
        if lines > _FEW_PASSES_LINES:
            manager = keep(llvm.create_new_module_pass_manager())
            manager.add_sroa_pass()
            manager.add_simplify_cfg_pass()
            manager.add_instruction_combine_pass()
            manager.add_simplify_cfg_pass()
        else:
            manager = keep(passes.getModulePassManager())
        manager.run(module, passes)
        if fenced:
            context = keep(llvm.create_context())
            module = keep(llvm.parse_assembly(ternary.fence_selects(str(module)), context))
        yield machine, module


def _first_attempt(text: str, target: Target, vectorise: bool) -> bytes | None:
    """None if it may be wrong."""
    with _optimised(text, target, vectorise) as (machine, module):
        code = bytes(machine.emit_object(module))
    return None if target.mask_registers and ternary.is_suspect(code) else code


def object_code(text: str, target: Target, *, vectorise: bool = False) -> bytes:
    if code := _first_attempt(text, target, vectorise):
        return code
    with _optimised(text, target, vectorise, fenced=True) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    fenced = target.mask_registers and not _first_attempt(text, target, False)
    with _optimised(text, target, False, fenced) as (machine, module):
        return str(machine.emit_assembly(module))
