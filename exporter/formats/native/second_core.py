"""Finds the work that a second core can take.

Handing work to another core and getting the result back takes up to a microsecond, which is as long as a small layer
takes. So only three kinds of work are worth it:

- what can run beside a whole loop;
- within that loop, a multiplication whose inputs are ready well before its result is needed;
- elsewhere, half of a large multiplication.

None changes the arithmetic, so the results are the same on one core and on two.
"""

from dataclasses import replace

from genexport.exporter.formats.native.program import MatMul, Repeat, SideBySide, Step, arithmetic_in, multiplications

LEAST_JOB = 2**17  # multiplications
LEAST_TO_HALVE = 2**18  # bytes of weights, times rows


def shared(steps: list[Step]) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        if not isinstance(step, Repeat):
            result.append(step)
            continue
        needed, independent = _split_by_need(result, [step])
        is_innermost = not any(isinstance(inner, Repeat) for inner in step.body)
        # A loop over the samples may be stopped in the middle, and no job may outlive the call.
        if is_innermost and not step.follows_samples and multiplications(independent) >= LEAST_JOB:
            loop = replace(step, body=_with_urgent_job(step.body))
            result = [*needed, SideBySide(main=[loop], helper=independent)]
        else:
            result.append(replace(step, body=shared(step.body)))
    return [_halved(step) if isinstance(step, MatMul) else step for step in result]


def has_jobs(steps: list[Step]) -> bool:
    return any(isinstance(step, SideBySide) or (isinstance(step, Repeat) and has_jobs(step.body)) for step in steps)


def _split_by_need(earlier: list[Step], later: list[Step]) -> tuple[list[Step], list[Step]]:
    """The earlier steps that must end before the later ones start, and the others."""
    read = {view.owner for step in arithmetic_in(later) for view in step.reads}
    needed: list[Step] = []
    independent: list[Step] = []
    for step in reversed(earlier):
        parts = list(arithmetic_in([step]))
        if isinstance(step, Repeat | SideBySide) or any(part.out.owner in read for part in parts):
            read |= {view.owner for part in parts for view in part.reads}
            needed.append(step)
        else:
            independent.append(step)
    return needed[::-1], independent[::-1]


def _with_urgent_job(steps: list[Step]) -> list[Step]:
    """Hands over the largest multiplication, if at least as much other work can be done meanwhile."""
    largest = max(steps, key=lambda step: multiplications([step]), default=None)
    if not isinstance(largest, MatMul) or multiplications([largest]) < LEAST_JOB:
        return steps
    position = steps.index(largest)
    needed, independent = _split_by_need(steps[:position], [largest])
    meanwhile, afterwards = independent, steps[position + 1 :]
    while afterwards and not _reads_result(afterwards[0], largest):
        meanwhile.append(afterwards.pop(0))
    if multiplications(meanwhile) < multiplications([largest]):
        return steps
    return [*needed, SideBySide(main=meanwhile, helper=[largest], is_urgent=True), *afterwards]


def _reads_result(step: Step, producer: MatMul) -> bool:
    return any(view.owner is producer.out.owner for part in arithmetic_in([step]) for view in part.reads)


def _halved(step: MatMul) -> Step:
    rows = step.x.shape[0]
    panels = step.weights.shape[0]
    if panels < 2 or step.weights.size * rows < LEAST_TO_HALVE:
        return step
    middle = panels - panels // 2  # the helper starts later, so an odd panel is not its
    return SideBySide(main=[_panels(step, 0, middle)], helper=[_panels(step, middle, panels)])


def _panels(step: MatMul, first: int, last: int) -> MatMul:
    out, weights = step.out, step.weights
    _, inputs, width = weights.shape
    count = last - first
    return MatMul(
        replace(out, offset=out.offset + first * width * out.dtype.itemsize, shape=(out.shape[0], count * width)),
        step.x,
        replace(weights, offset=weights.offset + first * weights.strides[0], shape=(count, inputs, width)),
    )
