from examples import heat_equation


def test_it_matches_the_serial_run_and_draws_the_exchange(tmp_path, monkeypatch):
    monkeypatch.setattr(heat_equation, "SIZE", 50)
    heat_equation.main(picture := tmp_path / "timeline.svg")
    assert all(name in picture.read_text() for name in ("interior", "exchange_halos", "edges"))
