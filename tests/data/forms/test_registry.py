import pytest

from unalike.core.forms.form import FORMS, FormTables
from unalike.data.forms.readers import load_reader
from unalike.models.architectures.catalogue import FAMILIES


@pytest.mark.parametrize("kind", FORMS)
def test_what_a_form_names_exists(kind):
    spec, keys = FORMS[kind], FormTables.model_fields[kind].annotation.__args__[0]
    assert {"read", "declare", "read_new"} <= set(dir(load_reader(kind)))
    assert spec.model in FAMILIES
    assert spec.own_file in (None, *keys.model_fields)


def test_only_a_form_that_says_so_goes_beside_another():
    windows, channels = {"length": 4}, {"channels": {"a": ["x"], "b": ["y"]}}
    both = FormTables.model_validate({"windows": windows, "modalities": channels})
    assert (both.form, both.steps, both.spec.model) == ("modalities", 4, "fusion")
    with pytest.raises(ValueError, match="graph and windows both say what a row is"):
        FormTables.model_validate({"windows": windows, "graph": {}})
