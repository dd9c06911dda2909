"""PyTorch gives some results by columns, which decides whether a write reaches them."""

import io
import warnings

import pytest
import torch

import anabranch as ab

SOURCES = [
    torch.linalg.cholesky,
    torch.linalg.inv,
    lambda x: torch.linalg.lu_factor(x).LU * 2,
    lambda x: torch.fft.hfft(x, dim=1),
    lambda x: x.rot90(1, (1, 2)),
]


class Writes(torch.nn.Module):
    def forward(self, x):
        results = []
        for source in SOURCES:
            kept, written = source(x), source(x)
            kept.flatten(1).add_(1)
            kept.contiguous().mul_(2)
            written.mT.reshape(-1).add_(1)
            results += kept, written, source(x).as_strided((2, 2), (1, 2))
        return results


@pytest.fixture(scope="module")
def graph():
    example, batch = torch.eye(3).repeat(4, 1, 1), [{0: torch.export.Dim.DYNAMIC}]
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(Writes(), (example,), dynamic_shapes=batch)
        torch.export.save(program, file := io.BytesIO())
    return ab.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_views_and_copies_are_pytorchs(engine, graph, device):
    roots = torch.rand(5, 3, 3, generator=torch.Generator().manual_seed(0))
    x = roots @ roots.mT + 3 * torch.eye(3)
    found = ab.to_host(engine.compile(graph, device=device)(x.numpy()))
    torch.testing.assert_close(list(map(torch.from_numpy, found)), Writes()(x))
