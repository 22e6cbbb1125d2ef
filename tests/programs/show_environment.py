"""Prints what the rank really received, then stays for as long as a file named `hold` exists."""

import json
import os
import sys
import time
from pathlib import Path

table = os.environ.get("RANK_TABLE_FILE")
seen = {
    "env": dict(os.environ),
    "argv": sys.argv[1:],
    "table": table and json.loads(Path(table).read_text()),
    "nice": os.nice(0),
    "host": os.uname().nodename,
    "files": sorted(str(path) for path in Path().rglob("*") if path.is_file()),
}
print(json.dumps(seen))
print("step: 1")
while Path("hold").exists():
    time.sleep(0.05)
