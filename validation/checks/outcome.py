"""What one check found."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from genexport.validation.checks.exhibits import Exhibits


@dataclass(frozen=True)
class Outcome:
    passed: bool
    detail: str
    error: float | None = None
    tolerance: float | None = None
    where: dict[str, Any] = field(default_factory=dict)  # the first place that is out of tolerance
    excused: int = 0  # draws whose noise lies within rounding of a boundary
    narrow: bool = False  # it passed with so little to spare that inputs much like these may not
    gated: bool = False  # it judged a lower precision, and `detail` says what was measured and allowed
    blames_data: bool = False  # the failure may lie in the user's data, and not in the bundle
    inputs: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    exhibits: Exhibits | None = field(default=None, repr=False)
