"""The counted work of a step, against the launches of a real one."""

import functools

import pytest
import torch

import emulator
import lionk_cuda
from bench import counts, estimate, floors, host, ours, workloads
from bench.case import Case
from bench.compare import compare
from lionk_cuda.backends import CudaBackend
from lionk_cuda.backends.cuda.kernel_families import FAMILIES
from lionk_cuda.newton_schulz import schedules

CPU = torch.device("cpu")
WORKLOADS = workloads.named()
MODELS = ["gpt2", "llama-1b", "llama-8b", "experts", "per-head", "resnet-50"]


def launches_of_a_step(build, shapes):
    optimizer = host.stand_in(build, shapes, CPU)
    with emulator.recorded() as log:
        optimizer.step()
    return log


@pytest.mark.parametrize("name", WORKLOADS)
def test_counted_launches_are_those_of_a_real_step(h100, name):
    workload = WORKLOADS[name]
    log = launches_of_a_step(
        functools.partial(lionk_cuda.Muon, kernel=h100.kernel), workload.shapes
    )
    found = counts.count(h100, workload)
    assert len(log) == found.launches
    tables = -(-len(WORKLOADS[name].shapes) // h100.runtime.native.MAX_RUNS)
    assert sum("UpdateParams" in launch.params for launch in log) == max(found.chunks, tables)
    # prepare_panels has a block for each panel, and normalize might read and write them all.
    staging = [launch for launch in log if "PrepareParams" in launch.params]
    staged = 2 * 64 * 64 * sum(launch.grid[0] for launch in staging[::2])
    assert found.least_bytes == 20 * workload.weights + staged
    assert found.most_bytes == found.least_bytes + 2 * staged
    assert found.workspace_bytes <= 2**30


@pytest.mark.parametrize("schedule", schedules.NAMED)
def test_launches_are_counted_for_every_schedule(h100, schedule):
    build = functools.partial(lionk_cuda.Muon, kernel=h100.kernel, schedule=schedule)
    log = launches_of_a_step(build, WORKLOADS["llama-1b"].shapes)
    assert len(log) == counts.count(h100, WORKLOADS["llama-1b"], schedule).launches


@pytest.mark.parametrize("name", ["gpt2", "llama-1b"])
def test_counted_flops_are_those_of_the_launched_tiles(name):
    """The mma kernel has a block for each tile. With one shape, a launch has one k."""
    workload = WORKLOADS[name]._replace(layer=WORKLOADS[name].layer[2:3], layers=4)
    kernel = "mma:128x128"
    with host.dry_h100() as runtime:
        backend = CudaBackend.create(runtime, CPU, kernel)
        log = launches_of_a_step(functools.partial(lionk_cuda.Muon, kernel=kernel), workload.shapes)
    [plan] = backend.plan(counts.runs_of(backend, workload.shapes), 2**30)
    products = [launch for launch in log if launch.block[0] > 32][2:]
    planned = counts.product_launches(runtime.native, plan)
    steps = [product.problem.k / product.problem.splits for [product] in planned]
    launched = sum(2 * 128**2 * k * x.grid[0] for x, k in zip(products, steps, strict=True))
    assert counts.count(backend, workload).flops == pytest.approx(launched)


@pytest.mark.parametrize("name", MODELS)
def test_at_most_26_bytes_a_weight(h100, name):
    workload = WORKLOADS[name]
    padding = 64 * (192 - 147) if name == "resnet-50" else 0  # of the first convolution
    found = counts.count(h100, workload)
    assert found.least_bytes == 22 * workload.weights + 2 * padding
    assert found.most_bytes == 26 * workload.weights + 6 * padding


@pytest.mark.parametrize(
    "shapes",
    ["32x2048x2048", "48x8192x2048", "8x4096x4096", "4x4096x14336", "llama-1b", "llama-8b"],
)
def test_flops_are_within_15_percent_of_the_gram_count(h100, shapes):
    workload = workloads.parse(shapes)
    assert 1 <= counts.count(h100, workload).flops / floors.least_flops(workload.shapes) <= 1.15


@pytest.mark.parametrize("name", MODELS[:-1])
def test_launches_do_not_grow_with_the_layers_of_a_chunk(h100, name):
    """Few layers take more: they leave multiprocessors idle, so k is split and then summed."""
    workload = WORKLOADS[name]
    build = functools.partial(lionk_cuda.Muon, kernel=h100.kernel, workspace_bytes=2**31)
    most = h100.runtime.native.MAX_RUNS // len(workload.layer)
    without_sums, in_all = set(), []
    for layers in 1, 2, most:
        deep = workload._replace(layers=layers)
        [plan] = h100.plan(counts.runs_of(h100, deep.shapes), 2**40)
        without_sums.add(len(counts.product_launches(h100.runtime.native, plan)))
        in_all.append(counts.count(h100, deep, workspace_bytes=2**40).launches)
    assert without_sums == {
        sum(launch.block[0] > 32 for launch in launches_of_a_step(build, workload.layer)) - 2
    }
    assert in_all[-1] == 2 + without_sums.pop() <= min(in_all)


def test_counts_and_host_time_print_their_tables(h100, monkeypatch):
    monkeypatch.setattr(host, "STEPS", 2)
    assert "22.0 to 26.0" in counts.tables(h100, [WORKLOADS["gpt2"]], "jordan")
    with emulator.recorded() as log:
        lines = host.table(CPU, sizes=[3]).splitlines()
    assert {f"Muon, {name}" for name in FAMILIES} <= {line.split("|")[1].strip() for line in lines}
    assert {"SweepParams", "UpdateParams"} <= {launch.params.split(":")[-1] for launch in log}


@pytest.mark.gpu
def test_counted_launches_are_those_that_the_profiler_sees(gpu_target):
    device, kernel = torch.device("cuda:0"), gpu_target.options["kernel"]
    workload = workloads.parse("2x24x72,40x16")
    case = Case("muon", workload, torch.float32, device)
    main_row = ours.of("muon", case.dtype, [kernel])[:1]
    [row] = compare(case, main_row, counts.H100_CEILINGS, 2, count_launches=True)
    assert row.status == "ok", row.traceback
    found = counts.count(CudaBackend.create(counts.runtime.current, device, kernel), workload)
    assert row.launches == found.launches and row.peak_bytes >= found.workspace_bytes


@pytest.mark.parametrize(("name", "share"), [("llama-8b", 0.36), ("llama-1b", 0.42)])
def test_the_rational_step_has_a_third_of_the_flops(h100, name, share):
    rational, jordan = (counts.count(h100, WORKLOADS[name], s) for s in ("rational", "jordan"))
    assert 0.3 * jordan.flops < rational.flops <= share * jordan.flops
    assert rational.workspace_bytes <= 2**30


@pytest.mark.parametrize(("name", "measured"), [("llama-8b", 77.5e-3), ("llama-1b", 46.1e-3)])
def test_the_estimate_is_near_the_steps_that_an_h100_timed(h100, name, measured):
    wgmma = CudaBackend.create(h100.runtime, CPU, "wgmma")
    parts = estimate.estimate(wgmma, WORKLOADS[name], "jordan", 2**30)
    assert sum(parts) == pytest.approx(measured, rel=0.1)
