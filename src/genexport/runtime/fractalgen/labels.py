"""The classes that a caller asks for."""

from typing import Any

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import is_tensor


def checked_labels(labels: Any, classes: int) -> np.ndarray:
    """One class, or a list, array or tensor of them -> (images,) in int64."""
    # As objects, so that no number is rounded or overflows before it has been looked at.
    given = np.atleast_1d(np.array(labels.tolist() if is_tensor(labels) else labels, dtype=object))
    if given.ndim != 1 or not given.size:
        raise InputError(f"The labels have shape {given.shape}; expected one class for each image, and at least one.")
    for label in given:
        is_whole = isinstance(label, int | np.integer) and not isinstance(label, bool)
        if not is_whole or not 0 <= label < classes:
            raise InputError(f"There is no class {label!r}. This model's classes are the numbers 0 to {classes - 1}.")
    return given.astype(np.int64)
