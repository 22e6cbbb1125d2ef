"""Following a guide of the manual as its reader would.

A block after "this as `NAME`" is saved under that name. An `sh` block is run, unless a comment before it says
"not run". A `text` block shows lines of the last output, with … for what varies.
"""

import re
import subprocess

from harness import BIN, PATIENCE, ROOT

GUIDES = ROOT / "docs" / "guides"
_BLOCK = re.compile(r"([^\n]*)\n+```(\w+)\n(.*?)^```", re.M | re.S)


def follow(name, project):
    """Returns the output of each block that was run."""
    home = project.folder.parent / "home"
    home.mkdir(exist_ok=True)
    env = project.env | {"PATH": f"{BIN}:{project.env['PATH']}", "HOME": str(home)}
    outputs = []
    for before, language, text in _BLOCK.findall((GUIDES / f"{name}.md").read_text()):
        if saved := re.search(r"this as `(.*?)`", before):
            project.write(saved[1], text)
        elif language == "sh" and "not run" not in before:
            done = subprocess.run(
                [*project.prefix, "bash", "-ec", f"exec 2>&1 </dev/null\n{text}"],
                cwd=project.folder,
                env=env,
                stdout=subprocess.PIPE,
                text=True,
                timeout=PATIENCE,
            )
            assert done.returncode == 0, text + done.stdout[-6000:]
            outputs.append(done.stdout)
        elif language == "text":
            for line in text.splitlines():
                assert re.search(".*".join(map(re.escape, line.split("…"))), outputs[-1]), outputs[-1][-6000:]
    assert outputs
    return outputs
