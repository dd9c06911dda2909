"""Exported models, as text and back."""

import pytest

import anabranch as ab
from tests.engine.frontends.text.comparing import round_trip


@pytest.mark.parametrize("name", ["minilm.pt2", "minilm.core.pt2"])
def test_a_loaded_model_survives_its_text(models, name):
    graph = ab.load(models / name)
    assert len(round_trip(graph).nodes) == len(graph.nodes) > 100
    assert graph.functions == {}
