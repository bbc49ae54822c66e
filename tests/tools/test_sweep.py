"""The sweep of the tiles and the run for compute-sanitizer, as far as they go without a GPU."""

import math
import re
from pathlib import Path

import pytest
import torch

import emulator
from bench import every_kernel, host, meters, sweep
from emulator.as_gpu import emulated
from lionk_cuda.backends import CudaBackend
from lionk_cuda.backends.cuda.kernel_families import FAMILIES
from lionk_cuda.core.directions import DIRECTIONS
from lionk_cuda.newton_schulz import schedules, variants
from lionk_cuda.step import selfcheck

CPU = torch.device("cpu")


def charge(monkeypatch, cycles_of):
    """In place of the profiler, the `nth` product launch of a call takes so many nanoseconds."""

    def profiler(call, device):
        with emulator.recorded() as log:
            call()
        products = [x for x in log if re.search(r"(Product|Update|dataflow::)Params", x.params)]
        return [
            meters.Launch("mma_product", cycles_of(nth, x) / 1e9) for nth, x in enumerate(products)
        ]

    monkeypatch.setattr(meters, "launches", profiler)
    monkeypatch.setattr(sweep, "_cublas_seconds", lambda *arguments: 1e-3)


def test_the_fit_recovers_the_costs_behind_its_timings(monkeypatch):
    cost, batch = sweep.Cost(900, 2500), (40, 128, 1024)
    products = variants.cheapest(schedules.resolve("jordan"), *batch[1:], 0.5, True).products

    def cycles_of(nth, launch):
        steps = products[nth % len(products)].inner // 64
        return 3000 + math.ceil(launch.grid[0] / 3) * (cost.per_tile + cost.per_slice * steps)

    charge(monkeypatch, cycles_of)
    monkeypatch.setattr(sweep, "BATCHES", [batch])
    monkeypatch.setattr(selfcheck, "require", lambda *_: None)
    with emulated(dry=True, multiprocessors=3):
        timings = sweep.measure(CPU, ["mma"])
    assert sweep.tables(timings, 1e9).count("PerSlice{900}, PerTile{2500}  // within 0%") == 3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sweep_times_every_tile_and_whole_steps(monkeypatch, family):
    charge(monkeypatch, lambda nth, launch: 1000)
    monkeypatch.setattr(sweep, "BATCHES", [(40, 128, 1024)])
    monkeypatch.setattr(selfcheck, "require", lambda *_: None)
    with emulated(dry=True, multiprocessors=3) as runtime:
        tiles = [tile.name for tile in CudaBackend.create(runtime, CPU, family).product_kernels]
        timings = sweep.measure(CPU, [family])
    assert {(p.tile, p.kind) for p in timings if isinstance(p, sweep.Product)} == {
        (tile, kind)
        for tile in tiles
        if family != "cublas"
        for kind in ("general", "symmetric", "update")
    }
    assert re.search(r"\| rational +\| 40 x 128x1024 +\| +0\.\d+", sweep.tables(timings, 1e9))


def test_a_dataflow_launch_cut_into_its_products_gives_the_same_step(monkeypatch):
    """So the sweep times real work on real values."""
    charge(monkeypatch, lambda nth, launch: 1000)
    monkeypatch.setattr(sweep, "REPEATS", 1)
    cut, whole = (torch.zeros(2, 70, 2500, requires_grad=True) for _ in range(2))
    cut.grad = whole.grad = torch.randn_like(cut)
    with emulated(multiprocessors=16):
        assert len(list(sweep._products(cut, "dataflow:128x384"))) > 10
        step = sweep._step(whole, "dataflow:128x384")
        step(), step()
    assert torch.equal(cut, whole)


def test_the_sanitizer_run_reaches_every_kernel(monkeypatch):
    swept, original = set(), CudaBackend.sweep

    def spy(backend, kernel, items):
        job = original(backend, kernel, items)
        return job._replace(run=lambda *arguments: (swept.add(kernel), job.run(*arguments)))

    monkeypatch.setattr(CudaBackend, "sweep", spy)
    with host.dry_h100() as runtime, emulator.recorded() as log:
        every_kernel.run(CPU, list(FAMILIES))
    launched = {(launch.params.split(":")[-1], launch.shared_bytes) for launch in log}
    for kernel in runtime.native.product_kernels():
        kinds = [""] if kernel.family == "dataflow" else ["Product", "Update"]
        assert {(f"{kind}Params", kernel.shared_bytes) for kind in kinds} <= launched
    assert {"LeafParams", "NeuronParams"} <= {params for params, _ in launched}
    assert any("Product" in launch.params and launch.block[0] == 32 for launch in log)  # split_sum
    source = (Path(__file__).parents[2] / "csrc/kernels/elementwise/sweeps.cu").read_text()
    assert swept == {*re.findall(r'\{"(\w+)",', source), *set(DIRECTIONS) - {"msign"}}
