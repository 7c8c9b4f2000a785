"""What every layer shares: dtypes, extents, elementwise operations, source locations and errors."""
