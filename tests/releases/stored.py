"""Where the files of the first release lie. See README.md."""

from pathlib import Path

RELEASED = Path(__file__).with_name("5b447a4")
