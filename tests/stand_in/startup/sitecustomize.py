"""With this folder on PYTHONPATH, every Python process gets the stand-in as soon as it has imported torch."""

import importlib.machinery
import sys


class _TorchFinder:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_install(module) -> None:
                execute(module)
                from tests.stand_in.device import install

                install()

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _TorchFinder())
