"""Entry point of `python -m tempcf` and `torchrun -m tempcf train`."""

import sys

from tempcf.cli import main

sys.exit(main())
