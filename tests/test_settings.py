from datetime import timedelta
from types import SimpleNamespace

import pytest
from celery import Celery

from anchorbeat.errors import InvalidSchedule, InvalidSetting
from anchorbeat.settings import Settings, app_zone


def app_with(main="shop", namespace=None, **values):
    app = Celery(main, set_as_current=False)
    app.config_from_object(SimpleNamespace(**values), namespace=namespace)
    return app


def plain(name, value):
    return f"anchorbeat_{name}", app_with(**{f"anchorbeat_{name}": value})


def updated(name, value):
    app = app_with()
    app.conf.update({f"anchorbeat_{name}": value})
    return f"anchorbeat_{name}", app


def under(namespace):
    def configure(name, value):
        spelling = f"{namespace}_ANCHORBEAT_{name.upper()}"
        return spelling, app_with(namespace=namespace, **{spelling: value})

    return configure


in_every_style = pytest.mark.parametrize(
    "configure",
    [plain, updated, under("CELERY"), under("JOBS")],
    ids=["plain", "updated", "CELERY_", "JOBS_"],
)


def test_nothing_is_required():
    assert Settings.of(app_with()) == Settings(None, "shop", None, 604800, 30, None, "127.0.0.1")


@pytest.mark.parametrize("main", [None, "__main__", "__mp_main__"])
def test_a_script_has_one_namespace_however_it_was_started(main):
    assert Settings.of(app_with(main)).namespace == "celery"


@in_every_style
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("store_url", " redis://localhost/1\n", "redis://localhost/1"),
        ("store_url", "", None),
        ("namespace", "é" * 50, "é" * 50),
        ("namespace", None, "shop"),
        ("schedules", ["default", "reports"], {"default", "reports"}),
        ("schedules", "default, reports,", {"default", "reports"}),
        ("claim_ttl", timedelta(hours=1), 3600),
        ("claim_ttl", "90.5", 90.5),
        ("metrics_port", "9808", 9808),
        ("metrics_address", "0.0.0.0", "0.0.0.0"),
        ("metrics_address", "::", "::"),
        ("always_apply_async", True, True),
        ("always_apply_async", "1", True),
        ("always_apply_async", "False", False),
    ],
)
def test_values_are_read_as_settings_and_environments_give_them(configure, name, value, expected):
    assert getattr(Settings.of(configure(name, value)[1]), name) == expected


@in_every_style
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("namespace", [5, " ", "é" * 51, "\udc80"]),
        ("schedules", [[], 5, ",", ["a", None], b"default"]),
        ("claim_ttl", [0, -1, True, "soon", float("nan"), float("inf"), timedelta(0)]),
        ("metrics_port", [0, 65536, True, 80.5, "http"]),
        ("metrics_address", ["localhost:9808", "http://localhost", 5]),
    ],
)
def test_a_bad_value_is_named_with_a_remedy(configure, name, values):
    for value in values:
        spelling, app = configure(name, value)
        with pytest.raises(InvalidSetting) as raised:
            Settings.of(app)
        assert str(raised.value).startswith(f"{spelling} cannot be {value!r}. Give ")


def test_the_store_url_is_never_shown():
    assert "hunter2" not in repr(Settings.of(plain("store_url", "redis://:hunter2@localhost")[1]))
    with pytest.raises(InvalidSetting, match="cannot be a bytes value") as raised:
        Settings.of(plain("store_url", b"redis://:hunter2@localhost")[1])
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("namespace", "typed", "meant"),
    [
        (None, "anchorbeat_namespce", "anchorbeat_namespace"),
        (None, "anchorbeat_url", "anchorbeat_store_url"),
        (None, "anchor_beat_store_url", "anchorbeat_store_url"),
        (None, "achorbeat_store_url", "anchorbeat_store_url"),
        ("CELERY", "CELERY_ANCHORBEAT_SCHEDULE", "CELERY_ANCHORBEAT_SCHEDULES"),
    ],
)
def test_a_misspelt_name_is_refused_with_the_right_one(namespace, typed, meant):
    with pytest.raises(InvalidSetting, match=rf"^{typed} is not a setting. Did you mean {meant}\?"):
        Settings.of(app_with(namespace=namespace, **{typed: "x"}))


def test_other_settings_are_left_alone():
    app = app_with(namespace="CELERY", ANALYTICS_STORE_URL="x", ANYMAIL={}, CELERY_BEAT_SCHEDULE={})
    assert Settings.of(app) == Settings(namespace="shop")


def test_the_prefix_may_be_left_out_but_two_spellings_must_agree():
    values = {"namespace": "CELERY", "ANCHORBEAT_NAMESPACE": "a"}
    assert Settings.of(app_with(**values)).namespace == "a"
    assert Settings.of(app_with(**values, CELERY_ANCHORBEAT_NAMESPACE="a")).namespace == "a"
    with pytest.raises(InvalidSetting, match="disagree"):
        Settings.of(app_with(**values, CELERY_ANCHORBEAT_NAMESPACE="b"))


@in_every_style
def test_a_later_change_wins(configure):
    _, app = configure("namespace", "first")
    assert Settings.of(app).namespace == "first"
    app.conf.anchorbeat_namespace = "second"
    assert Settings.of(app).namespace == "second"


def test_the_zone_is_read_when_asked_for():
    app = app_with(namespace="CELERY", CELERY_TIMEZONE="Asia/Kathmandu")
    assert str(app_zone(app)) == "Asia/Kathmandu"
    app = app_with()
    assert str(app_zone(app)) == "UTC"
    app.conf.timezone = "Europe/Paris"
    assert str(app_zone(app)) == "Europe/Paris"
    app.conf.timezone = "Europe/Pariss"
    with pytest.raises(InvalidSchedule, match=r"timezone=.*Europe/Pariss"):
        app_zone(app)
