"""Execute the notebooks and store their outputs: python -m tools.run_notebooks"""

import tempfile
from pathlib import Path

import nbclient
import nbformat


def executed(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=600, record_timing=False)
    return notebook


if __name__ == "__main__":
    for path in sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb")):
        notebook = executed(path)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # the libraries' log lines describe the machine
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)
