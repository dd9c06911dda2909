from tools.operator_table import PAGE, current_page


def test_the_operator_table_is_current():
    is_current = PAGE.read_text(encoding="utf-8") == current_page()
    assert is_current, "run: python -m tools.operator_table"
