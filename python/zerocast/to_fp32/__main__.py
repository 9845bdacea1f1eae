"""Writes the whole weights of a checkpoint, Zerocast's or DeepSpeed's, in fp32.

example: python -m zerocast.to_fp32 checkpoint-500 out/
"""

from __future__ import annotations

import argparse
import sys

from .._library import ZerocastError
from ..zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict


def main(name: str = "python -m zerocast.to_fp32") -> int:
    parser = argparse.ArgumentParser(name, description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint_dir", help="the folder that save_checkpoint was given")
    parser.add_argument("output_dir", help="the folder for the weights")
    parser.add_argument("--max_shard_size", default="5GB", help="of one file, such as 500MB (5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors, and no pickle")
    parser.add_argument("-t", "--tag", help="instead of the one that `latest` names")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="write only what was trained")
    parser.add_argument("-d", "--debug", action="store_true", help="show the traceback of an error")
    flags = vars(parser.parse_args())
    debug = flags.pop("debug")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**flags)
    except (ValueError, OSError, ZerocastError) as error:
        if debug:
            raise
        print(f"zerocast: {str(error).removeprefix('zerocast: ')}", file=sys.stderr)
        return 1 if isinstance(error, OSError) else 2
    print(f"the weights are in {flags['output_dir']}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
