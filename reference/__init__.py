"""Plain eager models, their configs, and the reading of checkpoints. They are the oracle, and are never tuned."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from genexport.reference.saving import save
from genexport.reference.wavenet.config import WaveNetConfig, receptive_field_size
from genexport.reference.wavenet.layers import Conv1d1x1, ResidualConv1dGLU
from genexport.reference.wavenet.model import WaveNet
from genexport.reference.wavenet.upsample import ConvInUpsampleNetwork

if TYPE_CHECKING:
    from genexport.reference.pixelloss.layers import (
        CausalAttention,
        CausalBlock,
        MlmLayer,
        scaled_dot_product_attention,
    )
    from genexport.reference.pixelloss.model import PixelLoss

__all__ = [
    "CausalAttention",
    "CausalBlock",
    "Conv1d1x1",
    "ConvInUpsampleNetwork",
    "MlmLayer",
    "PixelLoss",
    "ResidualConv1dGLU",
    "WaveNet",
    "WaveNetConfig",
    "receptive_field_size",
    "save",
    "scaled_dot_product_attention",
]


def __getattr__(name: str) -> Any:
    """The pixel head's names load on first use, since timm takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.pixelloss.{'model' if name == 'PixelLoss' else 'layers'}"), name)
