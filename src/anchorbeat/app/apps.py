"""What a Celery app does not say of itself."""

from celery import Celery, _state
from celery.loaders.default import Loader as DefaultLoader


def current_app_unless_blank() -> Celery | None:
    """Celery makes an app named "default" when there is none."""
    app = _state.get_current_app()
    return None if app.main == "default" and not app.fixups else app


def lacks_configuration(app: Celery) -> bool:
    """Whether the app is the one that the `celery` command makes up, and has found no module."""
    if type(app.loader) is not DefaultLoader:
        return False
    app.conf.get("result_backend")  # Celery loads its configuration on the first read.
    return not app.loader.configured
