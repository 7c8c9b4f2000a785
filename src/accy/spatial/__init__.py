"""Points in space: grids over them, and their neighbours."""

from accy.spatial.grids import cell_counts, cell_ids, sample_grid
from accy.spatial.search import neighbor_count, neighbors

__all__ = ["cell_counts", "cell_ids", "neighbor_count", "neighbors", "sample_grid"]
