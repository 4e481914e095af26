"""Loads machine code into the process: our own objects, and other people's shared libraries.

Neither LLVM's linker nor the system's is used. The first takes longer to import than all the rest
of a warm start, and both trust their input, so a damaged file would end the process.
"""
