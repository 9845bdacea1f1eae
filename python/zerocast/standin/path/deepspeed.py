"""Puts Zerocast's stand-in in this module's place."""

from zerocast.standin.finder import install

install()
