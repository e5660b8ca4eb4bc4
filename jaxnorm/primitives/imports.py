"""Acts on a module once something else has imported it.

checkify and jet need a rule for each of our primitives. Importing them here would add about a third
to jaxnorm's import time. Adding the rules while a call is traced would be too late, because `jit`
may have cached that trace before they were imported. The finder ignores all other modules.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = defaultdict(list)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _waiting[name].append(action)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name in _waiting else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                for action in _waiting.pop(module.__name__, ()):
                    action(module)

            spec.loader.exec_module = execute_and_act
        return spec


sys.meta_path.insert(0, _Finder())
