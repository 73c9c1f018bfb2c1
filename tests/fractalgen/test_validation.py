"""Faults that are planted in a FractalGen's graphs or in its driver, and that validation must find."""

import re
from pathlib import Path

import pytest
import torch
from PIL import Image

import genexport
from genexport.exporter.fractalgen import graphs as graph_maker
from genexport.exporter.graph import Affine
from genexport.runtime.fractalgen import drawing, graph_runner
from genexport.validation.fractalgen import suite
from genexport.validation.fractalgen.portions import Budget
from support import BLOTS, DIGITS, GUIDED, checkpoint, random_fractal


@pytest.fixture(params=["whole images", "some patches"])
def extent(request, monkeypatch):
    """A published model is too large for whole images to be checked."""
    if request.param == "some patches":
        monkeypatch.setattr(suite, "CASE_BUDGET", Budget(work=1, pixels=1))
    return request.param


@pytest.fixture
def export_with(monkeypatch, tmp_path):
    """Exports a model after `fault` has changed its graphs' modules, and returns the refusal."""
    correct = graph_maker.graphs

    def export(source, fault, precision="fp32"):
        def faulty(model, plan):
            graphs = correct(model, plan)
            fault({graph.name: graph.module for graph in graphs})
            return graphs

        monkeypatch.setattr(graph_maker, "graphs", faulty)
        with pytest.raises(genexport.ValidationError) as refusal:
            genexport.export("fractalgen", source, out=tmp_path / "b", precision=precision)
        assert not (tmp_path / "b").exists()
        return str(refusal.value)

    return export


def rotary_position_is_late(step):
    step.cosines[1:], step.sines[1:] = step.cosines[1:].roll(1, 0), step.sines[1:].roll(1, 0)


def first_token_is_not_silenced(step):
    step.cosines[0] = 1


def newest_entry_is_masked(step):
    step.first_to_see += 1


def conditions_are_not_reversed(mar_pass):
    mar_pass.register_forward_pre_hook(lambda _, xs: (torch.cat(xs[0].chunk(5, 1)[::-1], 1), *xs[1:]))


def guiding_pixel_is_faint(mar_pass):
    mar_pass.embed_guide.weight *= 0.99


@pytest.mark.parametrize(
    ("case", "graph", "fault"),
    [
        (DIGITS, "level0", rotary_position_is_late),
        (DIGITS, "level1", rotary_position_is_late),
        (DIGITS, "level1", first_token_is_not_silenced),
        (DIGITS, "level0", newest_entry_is_masked),
        (BLOTS, "level1", conditions_are_not_reversed),
        (GUIDED, "level2", conditions_are_not_reversed),
        (GUIDED, "level1", guiding_pixel_is_faint),
    ],
)
def test_a_fault_in_a_level_is_found_in_that_level(export_with, extent, case, graph, fault):
    assert f"where: graph {graph}, image" in export_with(checkpoint(case), lambda modules: fault(modules[graph]))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_fault_in_a_guiding_head_is_found_there(export_with, extent, precision):
    def fault(modules):
        modules["guide2"].network.to_logits[1].weight *= 1.01

    assert "where: graph guide2" in export_with(checkpoint(GUIDED), fault, precision)


def test_a_fault_in_only_the_later_rows_of_a_batch_is_found(copied, monkeypatch):
    run = graph_runner.GraphRunner.run

    def faulty(runner, graph, inputs):
        outputs = run(runner, graph, inputs)
        if graph == "level0":
            outputs["next_cond"][16:] *= 1.01
        return outputs

    bundle = copied(DIGITS)
    monkeypatch.setattr(graph_runner.GraphRunner, "run", faulty)
    assert [(check.name, check.graph) for check in genexport.validate(bundle).failures] == [("batch", "level0")]


def test_a_gross_fault_does_not_pass_the_gate(export_with):
    refusal = export_with(checkpoint(DIGITS), lambda modules: rotary_position_is_late(modules["level1"]), "int8")
    assert "KL" in refusal


def test_one_percent_in_any_matrix_of_a_level_is_found(export_with):
    model = random_fractal(
        1,
        generator_type_list=("mar", "ar", "ar"),
        embed_dim_list=(8, 8, 8),
        num_blocks_list=(1, 1, 1),
        num_heads_list=(2, 2, 2),
    )

    def matrices(modules):
        levels = [modules[name] for name in ("level0", "finish0", "level1")]
        return [part for level in levels for part in level.modules() if isinstance(part, Affine)]

    for index in range(12):

        def fault(modules, index=index):
            assert len(matrices(modules)) == 12
            matrices(modules)[index].weight *= 1.01

        assert "a condition from level" in export_with(model, fault)


def stale_cache(monkeypatch):
    """Each step stores the entries of the step before."""
    run, earlier = graph_runner.GraphRunner.run, {}

    def lagging(runner, graph, inputs):
        outputs = run(runner, graph, inputs)
        if graph == "level1":
            if inputs["position"][0] == 0:
                earlier["entries"] = outputs["entries"]
            outputs["entries"], earlier["entries"] = earlier["entries"], outputs["entries"]
        return outputs

    monkeypatch.setattr(graph_runner.GraphRunner, "run", lagging)


def with_steps(change):
    def plant(monkeypatch):
        steps_of = drawing.steps_of
        monkeypatch.setattr(drawing, "steps_of", lambda level, *rest: change(steps_of(level, *rest), level))

    return plant


@with_steps
def guidance_is_a_step_late(steps, level):
    return [step._replace(cfg=earlier.cfg) for step, earlier in zip(steps, [steps[0], *steps], strict=False)]


@with_steps
def guidance_rises_at_every_level(steps, level):
    return [
        step._replace(cfg=1 + (step.cfg - 1) * (i + 1) / len(steps)) if level.depth else step
        for i, step in enumerate(steps)
    ]


@with_steps
def passes_draw_equal_shares(steps, level):
    ends = [level.patches * i // len(steps) for i in range(len(steps), -1, -1)]
    return [step._replace(ranks=slice(ends[i + 1], ends[i])) for i, step in enumerate(steps)]


def left_and_right_are_swapped(monkeypatch):
    neighbours = drawing.neighbours
    monkeypatch.setattr(drawing, "neighbours", lambda grid: neighbours(grid)[:, [0, 1, 4, 3, 2]])


@pytest.mark.parametrize(
    ("case", "plant", "graph"),
    [
        (DIGITS, stale_cache, "level1"),
        (DIGITS, guidance_is_a_step_late, "sample"),
        (BLOTS, guidance_is_a_step_late, "sample"),
        (BLOTS, guidance_rises_at_every_level, "sample"),
        (BLOTS, passes_draw_equal_shares, "sample"),
        (BLOTS, left_and_right_are_swapped, "level0"),
    ],
)
def test_a_fault_between_the_graphs_is_found(copied, monkeypatch, extent, case, plant, graph):
    bundle = copied(case)
    (passed,) = genexport.validate(bundle, only="generate").checks[1:]
    assert passed.passed and ("patches of" in passed.detail) == (extent == "some patches")
    plant(monkeypatch)
    (failure,) = genexport.validate(bundle, only="generate").failures
    assert failure.graph == graph


@pytest.fixture
def real_images(exported, tmp_path):
    """Samples of the trained model stand in for its training data."""
    (tmp_path / "real").mkdir()
    for i, image in enumerate(genexport.load(exported(DIGITS)).generate(range(10), seed=1, cfg=1, temperature=1)):
        Image.fromarray(image).save(tmp_path / "real" / f"{i}.png")
    return tmp_path / "real"


@pytest.mark.parametrize("heads", ["2,3,2", "4,6,2", "8,1,2"])
def test_real_images_find_a_wrong_head_count(cli, real_images, heads):
    cli("onnx", "fractalgen", checkpoint(DIGITS), "-o", "b", "--set", f"num_heads_list={heads}")
    assert (
        "with --set num_heads_list=4,3,2;"
        in cli("validate", "b", "--targets", real_images, "--only", "config", status=1).err
    )


def test_real_images_pass_the_right_config_and_the_report_shows_pictures(cli, copied, real_images):
    bundle = copied(DIGITS)
    assert "none of 14 other configs" in " ".join(
        cli("validate", bundle, "--targets", real_images, "--html", "r.html").out.split()
    )
    assert len(re.findall(r'<img class="picture" src="data:image/png', Path("r.html").read_text())) == 2
    assert "at least 2 images" in cli("validate", bundle, "--targets", real_images / "1.png", status=2).err
    assert "no class 10" in cli("validate", bundle, "--targets", real_images, "--class", 10, status=2).err
    assert "no input file" in cli("validate", bundle, "--inputs", real_images / "1.png", status=2).err


def test_guiding_pixels_are_scored_with_the_class_given(copied, tmp_path):
    bundle = copied(GUIDED)
    paths = [tmp_path / "wide.jpg", tmp_path / "grey.png"]
    Image.radial_gradient("L").resize((90, 50)).convert("RGB").save(paths[0])
    Image.linear_gradient("L").save(paths[1])
    reports = [genexport.validate(bundle, targets=paths, only="config", class_=label) for label in (None, 3)]
    details = {report.checks[1].detail for report in reports}
    assert len(details) == 2 and all("bits per channel" in detail for detail in details)
