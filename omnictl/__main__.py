import sys

from omnictl.cli import main

sys.exit(main())
