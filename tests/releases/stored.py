"""Where the files of earlier releases lie. See README.md."""

from pathlib import Path

RELEASED = Path(__file__).with_name("5b447a4")
"""The first release."""
SECOND = Path(__file__).with_name("e754bf1")
RELEASES = (RELEASED, SECOND)
