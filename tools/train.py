"""The same as `retina train`."""

import sys

from retina_plugin.commands.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
