import sys

from xprof_frames.cli import main

if __name__ == "__main__":
    sys.exit(main())
