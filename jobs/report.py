"""`spark-submit jobs/report.py OPTIONS` is equivalent to `tempcf report OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["report", *sys.argv[1:]]))
