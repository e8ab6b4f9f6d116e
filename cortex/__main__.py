"""`python -m cortex`."""

from cortex.cli import main

main(prog_name="cortex")
