"""float64 in integer arithmetic, which carries Python's floats on devices without that type.

Arithmetic, square roots, rounding and conversions give the bits that IEEE 754 asks for, subnormal
numbers included, except that a nan may lose its payload. No float operation is used, so a device's
own rounding and flushing cannot matter. Only `fmod` has a loop, and nothing else branches.

| File | Holds |
| --- | --- |
| `builder` | Writing IR with constants folded |
| `wide` | Integers of 128 bits, and long division |
| `number` | A float64 in parts; rounding and conversions |
| `arithmetic` | The exactly rounded operations |
| `elementary` | The common library functions, in fixed point |
| `rewriting` | The pass that puts these in a kernel |
"""

from halden.compiler.softfloat.rewriting import emulate_float64

__all__ = ["emulate_float64"]
