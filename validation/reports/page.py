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
from genexport.validation.checks.exhibits import ErrorChart
from genexport.validation.reports.report import Report

CHART_WIDTH = 640
CHART_HEIGHT = 120
CHART_POINTS = 320
SMALLEST_SHOWN = 1e-9
LARGEST_SHOWN = 1e9
FFT = 256
DECIBELS = 80


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def _png(pixels: np.ndarray) -> str:
    content = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(content, "png")
    return _data_url("image/png", content)


def wav(audio: np.ndarray, rate: int) -> str:
    content = io.BytesIO()
    soundfile.write(content, np.nan_to_num(audio).clip(-1, 1), rate, format="wav")
    return _data_url("audio/wav", content)


def spectrogram(audio: np.ndarray) -> str:
    padded = np.pad(np.nan_to_num(audio), FFT // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, FFT)[:: max(len(audio) // CHART_WIDTH, 1)]
    magnitude = np.abs(np.fft.rfft(frames * np.hanning(FFT))) / (FFT / 4)
    level = (20 * np.log10(magnitude.T[::-1] + 1e-9) / DECIBELS + 1).clip(0, 1)
    red = level**0.7
    green = level**1.5
    blue = np.sin(np.pi * level).clip(0) * 0.5 + level**4 * 0.6
    return _png(255 * np.stack([red, green, blue], -1).clip(0, 1))


def picture(levels: np.ndarray) -> str:
    return _png(levels.clip(0, 255))


def chart(shown: ErrorChart) -> dict[str, Any]:
    """The lines of the error and of the tolerance, on a log scale."""
    errors = np.nan_to_num(shown.errors, nan=LARGEST_SHOWN).clip(SMALLEST_SHOWN, LARGEST_SHOWN)
    tolerances = np.nan_to_num(shown.tolerances).clip(SMALLEST_SHOWN, LARGEST_SHOWN)
    # Each point is the draw that comes closest to its tolerance in one stretch, so that no failure is smoothed away.
    shares = errors / tolerances
    stretches = np.array_split(np.arange(len(errors)), min(len(errors), CHART_POINTS))
    draws = [stretch[shares[stretch].argmax()] for stretch in stretches]
    decades = np.log10([errors[draws], tolerances[draws]])
    low = np.floor(decades.min())
    high = np.floor(decades.max()) + 1

    xs = np.linspace(0, CHART_WIDTH, len(draws))
    error_line, tolerance_line = (
        " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True))
        for ys in CHART_HEIGHT * (high - decades) / (high - low)
    )
    return {"errors": error_line, "tolerances": tolerance_line, "low": f"1e{low:.0f}", "high": f"1e{high:.0f}"}


def html(reports: Sequence[Report]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"))
    drawing = {"wav": wav, "spectrogram": spectrogram, "picture": picture, "chart": chart}
    return template.render(reports=reports, width=CHART_WIDTH, height=CHART_HEIGHT, **drawing)
