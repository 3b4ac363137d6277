"""Compiles the pipelines to YAML. The same as `tpuflow compile`; see `python compile.py -h`."""

import sys

from tpuflow.cli.main import main

if __name__ == "__main__":
    main(["compile", *sys.argv[1:]])
