"""`python -m taktd.runtime` is the `taktd` command."""

from taktd.runtime.cli import main

main()
