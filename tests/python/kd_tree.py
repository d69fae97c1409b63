"""Writes what SciPy's KD-tree finds for the points and queries in a folder."""

import sys
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

folder, k, radius = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
tree, queries = KDTree(np.load(folder / "x.npy")), np.load(folder / "y.npy")
for name, bound in [("knn", np.inf), ("radius", radius)]:
    distances, indices = tree.query(queries, k, distance_upper_bound=bound)
    np.save(folder / f"{name}.npy", np.where(np.isfinite(distances), indices, -1))
