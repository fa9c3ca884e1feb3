"""Runs `farm build` on a cluster's head, and takes the same arguments:

    ray submit cluster.yaml jobs/submit.py -- jobs/nightly.yaml

Paths start at the home folder on the head, and the bundles are written to ~/build.
"""

import socket
import sys

from farm.cli import main
from farm.targets import resolve_target

if __name__ == "__main__":
    cpu = resolve_target("host").cpu
    print(f'building on {socket.gethostname()}, where the target "host" means {cpu}', file=sys.stderr)
    sys.argv[1:1] = ["build", "--address", "auto"]
    main()
