"""Whether the config suits real data. Parity cannot tell: a wrong config is wrong in the eager model too."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from genexport.validation.outcome import Outcome
from genexport.validation.suite import Suite

# A rival is clearly better if it saves this many bits per item, and this many standard errors.
MARGIN_BITS = 0.02
MARGIN_ERRORS = 5


def best_config(suite: Suite, config: Mapping[str, Any], build: Callable[[Mapping[str, Any]], nn.Module]) -> Outcome:
    own = suite.surprise(suite.single)
    cost, rivals = float(own.mean()), []
    for settings in suite.rival_configs():
        if changed := {key: value for key, value in settings.items() if config[key] != value}:
            saved = own - suite.surprise(build({**config, **changed}).to(suite.device))
            margin = max(MARGIN_BITS, MARGIN_ERRORS * float(saved.std()) / len(saved) ** 0.5)
            options = " ".join(f"--set {key}={str(value).lower()}" for key, value in changed.items())
            rivals.append((float(saved.mean().nan_to_num(-1e30)), margin, options))
    detail = f"the data costs {cost:.3f} bits per {'sample' if suite.unit == 'samples' else 'channel'}"
    if not own.isfinite().all():
        return Outcome(False, detail)
    if better := [rival for rival in rivals if rival[0] > rival[1]]:
        saved_bits, margin, options = max(better)
        detail += f", but {cost - saved_bits:.3f} with {options}; export again with that and --force"
        return Outcome(False, detail, saved_bits, margin)
    runner_up = f"; the best of {len(rivals)} other configs costs {cost - max(rivals)[0]:.3f}" if rivals else ""
    return Outcome(True, detail + runner_up)
