"""Turns a ZeRO 1-3 checkpoint of DeepSpeed's into one of Zerocast's. The source is only read."""
