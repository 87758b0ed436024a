"""`spark-submit jobs/run.py OPTIONS` is equivalent to `tempcf run OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["run", *sys.argv[1:]]))
