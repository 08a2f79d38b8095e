"""Print the lowest versions that pyproject.toml allows its users, as pip requirements."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in [*project["dependencies"], *extras["plot"], *extras["dask"]]:
    print(requirement.replace(">=", "=="))
