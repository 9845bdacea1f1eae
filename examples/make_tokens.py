"""Turns a text into the 16-bit token ids that `zerocast train --model FOLDER` learns from."""

import argparse
import array
from pathlib import Path

from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokens", type=Path, help="a new file")
    parser.add_argument("--model", default="openai-community/gpt2", help="whose tokenizer to use: a name or a folder")
    flags = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    with flags.text.open(encoding="utf-8") as text, flags.tokens.open("xb") as tokens:
        while lines := text.readlines(1 << 20):
            array.array("H", tokenizer.encode("".join(lines), verbose=False)).tofile(tokens)


if __name__ == "__main__":
    main()
