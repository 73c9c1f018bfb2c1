"""Reports as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import soundfile
from PIL import Image

from genexport.text import printable
from genexport.validation.reports.report import Report

CHART_WIDTH, CHART_HEIGHT = 640, 120
FFT = 256
DECIBELS = 80


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _png(pixels: np.ndarray) -> str:
    Image.fromarray(pixels.astype(np.uint8)).save(content := io.BytesIO(), "png")
    return _data_url("image/png", content)


def wav(audio: np.ndarray, rate: int | None) -> str:
    soundfile.write(content := io.BytesIO(), np.nan_to_num(audio).clip(-1, 1), rate or 22050, format="wav")
    return _data_url("audio/wav", content)


def spectrogram(audio: np.ndarray) -> str:
    padded = np.pad(np.nan_to_num(audio), FFT // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, FFT)[:: max(len(audio) // CHART_WIDTH, 1)]
    magnitude = np.abs(np.fft.rfft(frames * np.hanning(FFT))) / (FFT / 4)
    level = (20 * np.log10(magnitude.T[::-1] + 1e-9) / DECIBELS + 1).clip(0, 1)
    return _png(
        255 * np.stack([level**0.7, level**1.5, np.sin(np.pi * level).clip(0) * 0.5 + level**4 * 0.6], -1).clip(0, 1)
    )


def swatches(ids: np.ndarray) -> str:
    return _png(ids[None, :64].clip(0, 255))


def chart(errors: np.ndarray) -> dict[str, Any]:
    """The largest error in each stretch of draws, on a log scale."""
    peaks = np.array([part.max() for part in np.array_split(np.nan_to_num(errors, nan=1e9), min(len(errors), 320))])
    decades = np.log10(peaks.clip(1e-9, 1e9))
    low, high = np.floor(decades.min()), np.floor(decades.max()) + 1
    xs, ys = np.linspace(0, CHART_WIDTH, len(peaks)), CHART_HEIGHT * (high - decades) / (high - low)
    points = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True))
    return {"points": points, "low": f"1e{low:.0f}", "high": f"1e{high:.0f}", "count": len(errors)}


def html(reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"))
    drawing = {"wav": wav, "spectrogram": spectrogram, "swatches": swatches, "chart": chart}
    return template.render(reports=reports, width=CHART_WIDTH, height=CHART_HEIGHT, **drawing)
