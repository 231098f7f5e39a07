from functools import cache

import pytest

from tests.families.checks import Case
from tests.support.families import BUILDERS


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    @cache
    def build(family):
        BUILDERS[family](folder := tmp_path_factory.mktemp(family))
        return folder

    return build


@pytest.fixture
def case_of(built, project):
    return lambda family: Case(family, built(family), project)


@pytest.fixture
def case_in(project):
    """For another model that takes the same rows as a family."""
    return lambda family, folder: Case(family, folder, project)


@pytest.fixture(params=BUILDERS)
def case(request, case_of):
    return case_of(request.param)
