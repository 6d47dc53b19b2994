"""moto, an imitation of Amazon SQS."""

import os
import socket
import sys
from contextlib import suppress

from tests.servers.process import HOST, Server


class Sqs(Server):
    @property
    def url(self):
        return f"sqs://dummy:dummy@{HOST}:{self.port}"

    @property
    def variables(self):
        """With these, botocore looks for no real account and calls no other address."""
        return {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }

    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", HOST, "-p", self.port]

    def environment(self):
        return os.environ | self.variables

    def answers(self):
        with suppress(OSError), socket.create_connection((HOST, self.port), 1):
            return True
        return False
