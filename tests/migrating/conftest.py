import json

import pytest


@pytest.fixture
def schedule_json(project):
    """Run `celery schedule ... --json`, and return the answer."""

    def run(*arguments, **variables):
        result = project.run("schedule", *arguments, "--json", **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads(result.stdout)

    return run
