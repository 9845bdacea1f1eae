"""Prints the folder that turns the stand-in on when it leads PYTHONPATH."""

from . import FOLDER

print(FOLDER)
