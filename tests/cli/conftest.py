import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner

from anchorbeat.cli import command
from anchorbeat.model.alerts import logger
from anchorbeat.plugin import schedule
from tests.control.world import World


@pytest.fixture
def invoke():
    """Run `celery schedule ...` in this process. An exception that escapes fails the test."""

    def invoke(app, *arguments, code=0, input=None):
        context = CLIContext(app, no_color=True, workdir=None)
        # A command sets up the logger for the rest of its process, and here that goes on.
        level, before = logger.level, (logger.handlers.copy(), logger.propagate)
        try:
            result = CliRunner().invoke(
                schedule, arguments, input, obj=context, catch_exceptions=False, color=True
            )
        finally:
            logger.handlers, logger.propagate = before
            logger.setLevel(level)
        assert result.exit_code == code, result.output
        return result

    return invoke


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(command, "Schedule", lambda app: world.schedule)
    return world


@pytest.fixture
def cli(world, invoke):
    return lambda *arguments, **options: invoke(world.app, *arguments, **options).output
