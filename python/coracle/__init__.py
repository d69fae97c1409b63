"""Tensors on any GPU, beyond its memory. `coracle.torch` runs and trains PyTorch models on them.

>>> import coracle
>>> x = coracle.tensor([[1.0, 2.0], [3.0, 4.0]])
>>> (x @ x).tolist()
[[7.0, 10.0], [15.0, 22.0]]
"""

# The others import it while it imports them, so it must come first.
from ._tensor import Tensor as Tensor  # isort: skip
from ._ops import *  # isort: skip  # noqa: F403

from . import distributed as distributed
from . import fft as fft
from . import linalg as linalg
from ._autograd import no_grad as no_grad
from ._autograd import set_grad_enabled as set_grad_enabled
from ._create import arange as arange
from ._create import from_dlpack as from_dlpack
from ._create import tensor as tensor
from ._device import Device as Device
from ._device import manual_seed as manual_seed
from ._device import set_default_device as set_default_device
from ._dtype import DType as DType
from ._native import VERSION
from ._native import devices as devices
from ._native import is_grad_enabled as is_grad_enabled
from .errors import Error as Error
from .models import EmbeddingModel as EmbeddingModel
from .models import LanguageModel as LanguageModel

__version__ = VERSION

float32, float16, bfloat16 = DType.float32, DType.float16, DType.bfloat16
float64, complex64 = DType.float64, DType.complex64
int32, int64, uint32, uint8, bool = DType.int32, DType.int64, DType.uint32, DType.uint8, DType.bool

max, min, split = Tensor.max, Tensor.min, Tensor.split
