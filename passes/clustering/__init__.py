"""Mark for compilation: gives each node a cluster, or leaves it outside compilation with a reason."""

from passes.clustering.marking import mark_for_compilation
from passes.clustering.marks import Cluster, clusters_of, explanation
from passes.clustering.options import ClusteringOptions
from passes.graph.edges import GraphError

__all__ = ["Cluster", "ClusteringOptions", "GraphError", "clusters_of", "explanation", "mark_for_compilation"]
