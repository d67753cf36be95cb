"""The same as `retina test`."""

import sys

from retina_plugin.commands.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
