"""The CPU backend: SIMD kernels on a native thread pool, one native call for each program."""
