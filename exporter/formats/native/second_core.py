"""Finds the work that a second core can take.

Handing work to another core and getting the result back takes up to a microsecond, which is as long as a small layer
takes. So only three kinds of work are worth it:

- what can run beside a whole loop;
- within that loop, a multiplication whose inputs are ready well before its result is needed;
- elsewhere, half of a large step.

None changes the arithmetic, so the results are the same on one core and on two.
"""

from dataclasses import replace
from functools import partial

from genexport.exporter.formats.native.program import (
    Compute,
    MatMul,
    Repeat,
    SideBySide,
    Step,
    View,
    arithmetic_in,
    multiplications,
    with_views,
)

LEAST_JOB = 2**17  # multiplications
LEAST_TO_HALVE = 2**18  # bytes of weights, times rows
LEAST_READ_TO_HALVE = 2**19  # bytes of one operand, for the other steps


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
    return [_halved(step) for step in result]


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


def _halved(step: Step) -> Step:
    if isinstance(step, MatMul) and len(step.out.shape) == 2:
        return _halved_by_panels(step)
    if isinstance(step, MatMul | Compute) and max((view.size for view in step.reads), default=0) >= LEAST_READ_TO_HALVE:
        return _halved_by_rows(step)
    return step


def _halved_by_panels(step: MatMul) -> Step:
    rows = step.x.shape[0]
    panels, _, width = step.weights.shape
    if panels < 2 or step.weights.size * rows < LEAST_TO_HALVE:
        return step
    main, helper = (
        MatMul(step.out.part(1, first * width, last * width), step.x, step.weights.part(0, first, last))
        for first, last in _halves(panels)
    )
    return SideBySide(main=[main], helper=[helper])


def _halved_by_rows(step: MatMul | Compute) -> Step:
    """Along the first axis that the kernel does not take whole."""
    if isinstance(step, Compute) and step.may_be_early:  # a copy, which may yet be removed
        return step
    sizes = step.out.shape[:-2] if isinstance(step, MatMul) else step.out.shape[:-1]
    axis = next((axis for axis, size in enumerate(sizes) if size > 1), None)
    if axis is None:
        return step

    def half(first: int, last: int) -> Step:
        cut = partial(View.part, axis=axis, first=first, last=last)
        if isinstance(step, MatMul):
            return MatMul(cut(step.out), cut(step.x), cut(step.weights))
        return replace(step, out=cut(step.out), expression=with_views(step.expression, cut))

    main, helper = (half(*bounds) for bounds in _halves(sizes[axis]))
    return SideBySide(main=[main], helper=[helper])


def _halves(count: int) -> list[tuple[int, int]]:
    middle = count - count // 2  # the helper starts later, so an odd one is not its
    return [(0, middle), (middle, count)]
