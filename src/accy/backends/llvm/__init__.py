"""The LLVM emitter that the CPU and CUDA backends share."""
