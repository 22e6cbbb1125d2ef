import sys

from harness import ROOT

sys.path.append(str(ROOT))  # the simulated job is the benchmark's
