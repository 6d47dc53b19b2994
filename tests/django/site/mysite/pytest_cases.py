"""As clean_cases, with pytest-django's own marks."""

import pytest

from mysite.clean_cases import Adds

marks = [pytest.mark.django_db, pytest.mark.django_db(transaction=True), ()]


@pytest.mark.parametrize("_", [pytest.param(None, marks=mark) for mark in marks * 2])
def test_it_starts_clean(_):
    Adds().test_one()
