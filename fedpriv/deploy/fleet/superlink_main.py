"""Runs Flower's SuperLink for a deployment's roster.

Usage: python -m fedpriv.deploy.fleet.superlink_main FOLDER ARGUMENTS
"""

import sys
from functools import partial
from pathlib import Path

from fedpriv.deploy.fleet.admission import Admission
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.federation.link import programs

if __name__ == "__main__":
    admission = Admission(ServerFolder(Path(sys.argv.pop(1))))
    programs.run(partial(programs.superlink, lambda key: admission.name_of(key) is not None))
