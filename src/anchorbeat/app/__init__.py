"""What beat, workers and clients all need to know of a Celery app, such as where its store is."""

from celery import Celery, _state
from celery.loaders.default import Loader as DefaultLoader


def current_app_unless_blank() -> Celery | None:
    """Return the current app, unless it is the "default" that Celery makes when there is none."""
    app = _state.get_current_app()
    return None if app.main == "default" and not app.fixups else app


def lacks_configuration(app: Celery) -> bool:
    """Whether the app is the one that the `celery` command makes up, and has found no module."""
    if type(app.loader) is not DefaultLoader:
        return False
    app.conf.get("result_backend")  # Celery loads its configuration on the first read.
    return not app.loader.configured
