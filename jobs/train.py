"""`spark-submit jobs/train.py OPTIONS` is equivalent to `tempcf train OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["train", *sys.argv[1:]]))
