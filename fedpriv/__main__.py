"""Run the command line as `python -m fedpriv`."""

from fedpriv.cli.main import main

main()
