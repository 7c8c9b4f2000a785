"""Mappings for a GPU, where neighbouring threads take neighbouring 16-byte vectors."""
