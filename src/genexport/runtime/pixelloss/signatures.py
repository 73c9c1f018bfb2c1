"""The signatures of PixelLoss's graphs."""

from genexport.runtime.bundle.signature import BATCH, Port, Range, Signature
from genexport.runtime.pixelloss.pixels import PIXEL_LEVELS


def signatures(channels: int, most_pixels: int) -> dict[str, Signature]:
    """By graph."""
    batch = Range(1, min(256, most_pixels), most_pixels)
    ids = Port("ids", (BATCH, 3), "int64")
    predict = Signature(
        (Port("target", (BATCH, 3)), Port("cond", (BATCH, channels))),
        (Port("logits", (BATCH, 3, PIXEL_LEVELS)), ids, Port("loss", (BATCH,))),
        {BATCH: batch},
    )
    settings = (Port(name, (BATCH,)) for name in ("temperature", "cfg", "filter_threshold"))
    sample = Signature(
        (Port("cond", ("branches", BATCH, channels)), Port("noise", (BATCH, 3)), *settings),
        (Port("pixels", (BATCH, 3)), ids, Port("log_probs", (BATCH, 3))),
        {BATCH: batch, "branches": Range(1, 2, 2)},
    )
    return {"predict": predict, "sample": sample}
