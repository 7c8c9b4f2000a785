"""accy: a tensor compiler for NumPy-style Python."""
