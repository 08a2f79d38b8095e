"""The rules for each kind of device. Every file here is imported, and each `Backend` registers itself."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
