"""The NumPy-style functions, by subject. Each is written once, over traced arrays."""
