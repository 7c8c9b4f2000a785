"""The operations of `accy.base.elementwise` that are not native, written once for every backend.

Each takes scalars or vectors of float32, float64 or an integer dtype; `accy.kernel.values.apply` widens the
half types first. They keep C's special cases and subnormals, and are within 4 ulp with or without a fused
multiply-add. Both sides of a choice are computed and one is selected, unless one side is rare and long.
"""

from accy.kernel.maths.arithmetic import floor_divide, hypot, nextafter, remainder, rsqrt
from accy.kernel.maths.exponential import cosh, exp, expm1, sigmoid, sinh, tanh
from accy.kernel.maths.logarithm import acosh, asinh, atanh, log, log1p, log2, log10, softplus
from accy.kernel.maths.power import pow
from accy.kernel.maths.random import philox_high, philox_low, threefry
from accy.kernel.maths.special import digamma, erf, erfc, erfinv, lgamma
from accy.kernel.maths.trigonometry import acos, asin, atan, atan2, cos, sin, tan
