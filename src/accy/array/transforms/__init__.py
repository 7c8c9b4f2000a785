"""The transforms and control flow that users call, over pytrees of Arrays."""
