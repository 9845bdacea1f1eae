"""Puts Zerocast's stand-in in this module's place, unless the real DeepSpeed is here too."""

from zerocast_deepspeed.conflict import conflict

if sentence := conflict():
    raise ImportError(sentence)

from zerocast.standin.finder import install

install()
