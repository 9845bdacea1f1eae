"""The Python API reference, which is made from the docstrings."""

import inspect

import api_page
import zerocast


def test_the_page_is_current_and_has_every_public_function():
    page = (api_page.DOCS / "python-api.md").read_text()
    assert page == api_page.page(), "run ./dev docs"
    functions = [name for name in zerocast.__all__ if inspect.isfunction(getattr(zerocast, name))]
    assert not [name for name in functions if f"### zerocast.{name}\n" not in page], "add these to docs/api_page.py"
