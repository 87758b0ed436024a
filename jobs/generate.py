"""`spark-submit jobs/generate.py OPTIONS` is equivalent to `tempcf generate OPTIONS`."""

import sys

from tempcf.cli import main

sys.exit(main(["generate", *sys.argv[1:]]))
