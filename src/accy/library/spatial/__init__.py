"""Ops on points in space."""

from accy.library.spatial.neighbors import NEIGHBORS, Neighbors
from accy.library.spatial.sampling import FAMILY, Spatial

__all__ = ["FAMILY", "NEIGHBORS", "Neighbors", "Spatial"]
