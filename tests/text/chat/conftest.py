from functools import cache

import pytest

from tests.text.chat.answers import Writer
from tests.text.chat.templates import ALL_FAMILIES, prompter_for


@pytest.fixture(scope="session")
def writer_of(tmp_path_factory):
    @cache
    def make(name, has_special_markers=True):
        family, folder = ALL_FAMILIES[name], tmp_path_factory.mktemp(name)
        return Writer(
            prompter_for(family.template, folder, has_special_markers=has_special_markers, settings=family.settings)
        )

    return make
