"""The published models."""

from typing import NamedTuple


class Published(NamedTuple):
    # Users keep a name and change the widths, so these only guide a suggestion.
    embed_dim_list: tuple[int, ...]
    num_heads_list: tuple[int, ...]
    kind: str


PUBLISHED = {
    "fractalar_in64": Published((1024, 512, 128), (16, 8, 4), "ar"),
    "fractalmar_in64": Published((1024, 512, 128), (16, 8, 4), "mar"),
    "fractalmar_base_in256": Published((768, 384, 192, 64), (12, 6, 3, 4), "mar"),
    "fractalmar_large_in256": Published((1024, 512, 256, 64), (16, 8, 4, 4), "mar"),
    "fractalmar_huge_in256": Published((1280, 640, 320, 64), (16, 8, 4, 4), "mar"),
}
