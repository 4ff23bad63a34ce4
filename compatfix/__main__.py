import sys

from compatfix.cli import main

sys.exit(main())
