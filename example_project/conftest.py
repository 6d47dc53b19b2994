"""Puts the shop on the path of its tests, and its files in a temporary folder."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_data = TemporaryDirectory()
os.environ["SHOP_DATA"] = _data.name
sys.path.insert(0, str(Path(__file__).parent))
