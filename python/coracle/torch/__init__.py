"""Runs and trains PyTorch models on coracle's devices. It needs PyTorch.

>>> run = coracle.torch.inference_model(model, device="gpu")
>>> step = coracle.torch.training_model(model, optimizer, device="gpu", gpu_memory="2GiB")
>>> compiled = torch.compile(model, backend="coracle")
"""

from ..errors import UnsupportedError
from ._backend import backend
from ._inference import InferenceModel, inference_model
from ._training import TrainingModel, training_model

__all__ = [
    "InferenceModel",
    "TrainingModel",
    "UnsupportedError",
    "backend",
    "inference_model",
    "training_model",
]
