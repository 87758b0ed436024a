"""`spark-submit jobs/recommend.py OPTIONS` is equivalent to `tempcf recommend OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["recommend", *sys.argv[1:]]))
