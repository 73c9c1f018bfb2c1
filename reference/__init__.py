"""Plain eager models, their configs, and the reading of checkpoints. They are the oracle, and are never tuned."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from genexport.reference.checkpoints.saving import save as save
    from genexport.reference.pixelloss.layers import CausalAttention as CausalAttention
    from genexport.reference.pixelloss.layers import CausalBlock as CausalBlock
    from genexport.reference.pixelloss.layers import MlmLayer as MlmLayer
    from genexport.reference.pixelloss.layers import scaled_dot_product_attention as scaled_dot_product_attention
    from genexport.reference.pixelloss.model import PixelLoss as PixelLoss
    from genexport.reference.wavenet.config import WaveNetConfig as WaveNetConfig
    from genexport.reference.wavenet.config import receptive_field_size as receptive_field_size
    from genexport.reference.wavenet.layers import Conv1d1x1 as Conv1d1x1
    from genexport.reference.wavenet.layers import ResidualConv1dGLU as ResidualConv1dGLU
    from genexport.reference.wavenet.model import WaveNet as WaveNet
    from genexport.reference.wavenet.upsample import ConvInUpsampleNetwork as ConvInUpsampleNetwork

# Each is imported on first use, since torch and timm take seconds.
_HOMES = {
    **dict.fromkeys(("CausalAttention", "CausalBlock", "MlmLayer", "scaled_dot_product_attention"), "pixelloss.layers"),
    **dict.fromkeys(("WaveNetConfig", "receptive_field_size"), "wavenet.config"),
    **dict.fromkeys(("Conv1d1x1", "ResidualConv1dGLU"), "wavenet.layers"),
    "ConvInUpsampleNetwork": "wavenet.upsample",
    "PixelLoss": "pixelloss.model",
    "WaveNet": "wavenet.model",
    "save": "checkpoints.saving",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
