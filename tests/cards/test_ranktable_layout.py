import pytest

from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable import check_layout, chip_family, layout_allows


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("910A", ["910A", "Ascend 910A", "910ProB", "910PremiumA", "910"]),
        ("A2", ["910B4", "910B2C", "ascend910b", "a2"]),
        ("A3", ["Ascend910", "Ascend910_9391", "A3"]),
        (None, ["", "310P3", "Tesla V100"]),
    ],
)
def test_chip_names(family, names):
    assert {chip_family(name) for name in names} == {family}


@pytest.mark.parametrize(
    ("chip", "cards", "several", "allowed"),
    [
        ("910A", range(8), False, True),
        ("910A", [4, 5, 6, 7], False, True),
        ("910A", [3, 4], False, False),
        ("910A", [3, 4], True, True),
        ("910A", [0, 1, 2], False, False),
        ("910A", [0, 1, 2], True, False),
        ("910B3", [2, 3, 4], False, True),
        ("910B3", range(16), False, True),
        ("910B3", range(16), True, False),
        ("Ascend910", range(16), True, True),
        ("310P3", [2, 3, 4], False, True),
    ],
)
def test_both_functions_apply_the_rules_for_one_node(chip, cards, several, allowed):
    assert layout_allows(chip, cards, several) == allowed
    layout = dict.fromkeys(["n1", "n2"] if several else ["n1"], cards)
    if allowed:
        assert check_layout(chip, layout) == []
    else:
        with pytest.raises(InputError, match=f"n1: {chip} cannot use cards"):
            check_layout(chip, layout)


def test_unequal_counts():
    layout = {"n1": [0, 1], "n2": [0]}
    with pytest.raises(InputError, match="n1 has 2, n2 has 1"):
        check_layout("910A", layout)
    assert "slower" in check_layout("910B3", layout)[0]
    assert "slower" in check_layout("Ascend910", layout)[0]
    assert check_layout("", layout) == []


def test_the_halves_of_a_16_card_a2_pair_up():
    assert check_layout("910B2C", {"n1": [1, 9]}) == []
    assert "n and n+8" in check_layout("910B2C", {"n1": [1, 8]})[0]
