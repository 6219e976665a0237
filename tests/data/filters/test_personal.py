import dataclasses

import pytest

from tests.data.filters import planted
from vaultgemma.data.filters.chain import Filters, Verdict
from vaultgemma.data.filters.settings import FilterConfig

FILTERS = Filters(FilterConfig())
SWITCHES = {kind: f"{kind}s" for kind in planted.FORMS} | {"ip_address": "ip_addresses"}


@pytest.mark.parametrize("kind", planted.FORMS)
def test_each_form_becomes_its_placeholder_and_nothing_else_changes(kind):
    for sentence, value in planted.FORMS[kind]:
        expected = Verdict(text=sentence.format(f"[{kind.upper()}]"), redactions={kind: 1})
        assert FILTERS.apply(sentence.format(value)) == expected


@pytest.mark.parametrize("kind", planted.FORMS)
def test_each_kind_has_its_own_switch(kind):
    without = Filters(FilterConfig(**{SWITCHES[kind]: False}))
    alone = Filters(dataclasses.replace(FilterConfig.none(), **{SWITCHES[kind]: True}))
    for other, forms in planted.FORMS.items():
        text = forms[0][0].format(forms[0][1])
        assert (without.apply(text).text == text) == (other == kind)
        assert (alone.apply(text).text == text) == (other != kind)


def test_clinical_and_foreign_notes_are_untouched():
    for note in planted.NOTES:
        assert FILTERS.apply(note) == Verdict(text=note)


def test_many_values_in_one_text_are_all_counted():
    text = "İß ﬁ\n" + "\n\n".join(form.format(value) for forms in planted.FORMS.values() for form, value in forms)
    verdict = FILTERS.apply(text)
    assert verdict.redactions == {kind: len(forms) for kind, forms in planted.FORMS.items()}
    assert verdict.text.startswith("İß ﬁ\nWrite to [EMAIL].")


@pytest.mark.parametrize("between", [" ", ",", "/", ", ", "\n", "\t"])
def test_neighbours_are_both_replaced(between):
    for kind in ("email", "phone", "iban", "ip_address", "national_id"):
        value = planted.FORMS[kind][0][1]
        assert FILTERS.apply(value + between + value).redactions == {kind: 2}


def test_wrong_check_digits_are_left_alone():
    text = "Lot 4111 1111 1111 1112, DE88 3704 0044 0532 0130 00, 12345678A, 203.0.113.700"
    assert FILTERS.apply(text).text == text


def test_regions_decide_which_national_numbers_are_phones():
    text = "Hon har 08-123 456 78."
    assert Filters(FilterConfig(phone_regions=None)).apply(text).text == text
    assert Filters(FilterConfig(phone_regions="se")).apply(text).text == "Hon har [PHONE]."
