"""The tensor Program: its primitives, builder, interpreters and reference meaning."""
