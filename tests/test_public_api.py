"""What is public stays for good, so no change to it passes unnoticed."""

import inspect
from pathlib import Path

from tools import api_reference

PINNED = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()


def test_every_pinned_name_keeps_its_signature():
    assert sorted(set(PINNED) - set(api_reference.public_names())) == []


def test_every_public_name_is_pinned():
    unpinned = sorted(set(api_reference.public_names()) - set(PINNED))
    assert unpinned == [], "make these private, or add them to tests/public_names.txt for good"


def test_every_public_class_function_and_property_has_a_docstring():
    undocumented = [
        entry.name
        for entry in api_reference.entries()
        if inspect.isclass(entry.item)
        or inspect.isfunction(entry.item)
        or isinstance(entry.item, property)
        if not entry.name.endswith("__") and not api_reference.docstring_of(entry.item)
    ]
    assert undocumented == []


def test_the_api_reference_is_current():
    is_current = api_reference.PAGE.read_text(encoding="utf-8") == api_reference.current_page()
    assert is_current, "run: python -m tools.api_reference"
