"""The command line: `python -m lionk_cuda`."""

import argparse
import sys

from . import doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lionk_cuda")
    commands = parser.add_subparsers(required=True, metavar="command")
    check = commands.add_parser("doctor", help=doctor.__doc__, description=doctor.__doc__)
    check.set_defaults(run=lambda _: 0 if doctor.run() else 1)
    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
