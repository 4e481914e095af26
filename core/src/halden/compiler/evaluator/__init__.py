"""Runs IR, high level or lowered, in Python on host addresses.

This is the executable meaning of `ir`: the oracle for the passes, and the engine of backends that
have no compiler. No multiply fuses with an add. Work items run in C order, and those of a group
take turns between barriers.
"""

from halden.compiler.evaluator.launch import AccessHook, PreparedKernel, evaluate

__all__ = ["AccessHook", "PreparedKernel", "evaluate"]
