"""Routines over libraries with the interfaces of cuBLAS, cuFFT and cuSOLVER, which AMD's have too.

A plugin subclasses `Blas`, `Fft` and `Solver`, and gives each a `Binding`.
"""

from halden.backend.gpu_libraries.binding import Binding, BoundLibrary
from halden.backend.gpu_libraries.blas import Blas
from halden.backend.gpu_libraries.fft import Fft
from halden.backend.gpu_libraries.solver import Solver

__all__ = ["Binding", "Blas", "BoundLibrary", "Fft", "Solver"]
