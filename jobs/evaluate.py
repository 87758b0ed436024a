"""`spark-submit jobs/evaluate.py OPTIONS` is equivalent to `tempcf evaluate OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["evaluate", *sys.argv[1:]]))
