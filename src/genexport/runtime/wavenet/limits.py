"""The families and the largest sizes of WaveNet that genexport takes."""

WAVENET_FAMILIES = ("amphion", "r9y9-0.2", "r9y9-0.1")
MAX_LAYERS = 128
MAX_DILATION = 8192
MAX_HOP = 8192
MAX_KERNEL = 16
