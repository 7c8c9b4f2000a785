"""The kernels that accy knows, the typed queries that they answer, and a way to add your own."""

from accy.catalog.lookup import Entry, Selection, entries, find, select
from accy.catalog.registering import register, unregister
from accy.library.activation import Activation, Fused
from accy.library.attention import Attention
from accy.library.convolution.query import Convolution, FilterGradient, InputGradient, Pool
from accy.library.cumulative import Scan
from accy.library.factor import Elimination, Factor
from accy.library.family import Query
from accy.library.filter import Filter
from accy.library.histogram import Histogram
from accy.library.image import Image
from accy.library.indexing import Gather, Scatter, ScatterAdd
from accy.library.layout import Layout
from accy.library.matmul.query import BatchedProduct
from accy.library.matmul.special import MatrixProduct, MatrixVector, OuterProduct
from accy.library.random import Random
from accy.library.reduction import Reduction
from accy.library.rows import CrossEntropy, RowNormalization
from accy.library.segmented import Segmented
from accy.library.sorting import Sort, TopK
from accy.library.sparse import Sparse
from accy.library.spatial import Neighbors, Spatial
from accy.library.stencil import Stencil
from accy.tensor.windows import Window
