"""`spark-submit jobs/score.py OPTIONS` is equivalent to `tempcf score OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["score", *sys.argv[1:]]))
