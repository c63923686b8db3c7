"""As `preloaded`, for a sweep that uses the CPU kernels. Loading them starts no thread, so forking stays safe."""

from cnnbench.errors import library_notes
from cnnbench_layers.kernels.numba.convolution import load_kernels

with library_notes():
    load_kernels()
