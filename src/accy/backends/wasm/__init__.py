"""Plans as WebAssembly modules, for hosts that have no Python."""
