"""Bring the user's code to the workers, and nothing else that lies beside it."""

import ast
import contextlib
import hashlib
import importlib
import importlib.machinery
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import gymnasium
from gymnasium.envs.registration import EnvSpec

from callboard.actors import faults
from callboard.core.errors import InputError
from callboard.runtime.run_folder import is_run

MAX_BYTES = 256 * 2**20
CODE = (*importlib.machinery.SOURCE_SUFFIXES, *importlib.machinery.EXTENSION_SUFFIXES)


@dataclass(frozen=True)
class Luggage:
    """Workers on this machine get the driver's import path, and others get `files`."""

    paths: list[str]
    files: dict[str, bytes]
    registrations: bytes

    def unpack(self) -> None:
        """Runs in each worker, before anything of the user's is unpickled there."""
        import ray

        faults.may_exit = True
        sys.path += [path for path in self.paths if path not in sys.path]
        if self.files:
            node = ray._private.worker._global_node
            assert node
            folder = _written(self.files, Path(node.get_session_dir_path(), "callboard"))
            os.chdir(folder)
            sys.path.insert(0, str(folder))
            importlib.invalidate_caches()
        for spec in ray.cloudpickle.loads(self.registrations):
            gymnasium.registry.setdefault(spec.id, spec)


def pack(needed: object, registered: Sequence[EnvSpec], include: Sequence[str], *, is_local: bool) -> Luggage:
    """`needed` is all of the user's that the workers will be sent."""
    from ray import cloudpickle

    try:
        cloudpickle.dumps(needed)
        registrations = cloudpickle.dumps(list(registered))
    except Exception as error:
        raise InputError(
            f"Your environment, encoder or algorithm can't be sent to the workers ({error}). Define it in a "
            "module and name it as module:name, or use --actors 0."
        ) from error
    included = dict(_included(include))
    if is_local:
        return Luggage([str(Path(path).absolute()) for path in sys.path], {}, registrations)
    files = dict(_own_modules()) | included
    if (size := sum(path.stat().st_size for path in files.values())) > MAX_BYTES:
        raise InputError(
            f"Your code and --include hold {size / 2**20:,.0f} MiB, and the limit is "
            f"{MAX_BYTES // 2**20} MiB. Put large files on the nodes instead."
        )
    return Luggage([], {name: path.read_bytes() for name, path in files.items()}, registrations)


def _own_modules() -> Iterator[tuple[str, Path]]:
    """The modules and packages beside the script or in the current folder that are, or may be, imported."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "-").absolute()
    roots = list(dict.fromkeys([script.parent, Path.cwd()]))
    waiting = [
        name
        for name, module in list(sys.modules.items())
        if "." not in name
        and name != "callboard"
        and any(place.parent in roots for place in _places(name, module))
    ]
    waiting += _imports(script) if script.suffix == ".py" and script.is_file() else []
    done = {"callboard", "__main__", *sys.stdlib_module_names}
    while waiting:
        if (name := waiting.pop()) in done:
            continue
        done.add(name)
        found = importlib.machinery.PathFinder.find_spec(name, list(map(str, roots)))
        for place in map(Path, found.submodule_search_locations or [str(found.origin)] if found else []):
            for file in _files(place):
                if file.name.endswith(CODE):
                    yield file.relative_to(place.parent).as_posix(), file
                    waiting += _imports(file) if file.suffix == ".py" else []


def _places(name: str, module: object) -> list[Path]:
    own = getattr(module, "__dict__", {})
    return [
        Path(place).absolute()
        for place in own.get("__path__") or [own.get("__file__") or "/"]
        if name.isidentifier()
    ]


def _imports(file: Path) -> list[str]:
    """Also those inside functions, which may not have run yet."""
    imported = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imported.append(node.module)
    return [name.partition(".")[0] for name in imported]


def _included(patterns: Sequence[str]) -> Iterator[tuple[str, Path]]:
    for pattern in patterns:
        relative = Path(os.path.relpath(Path(pattern).expanduser()))
        if ".." in relative.parts:
            raise InputError(
                f"--include takes files below the current folder, and {pattern} lies outside it."
            )
        matches = [relative] if relative.exists() else Path().glob(str(relative))
        files = [
            file
            for match in matches
            for file in _files(match)
            if not any(map(_is_private, [file, *file.parents[:-1]]))
        ]
        if not files:
            raise InputError(
                f"--include {pattern} matches no file. Hidden files, run folders and virtual "
                f"environments stay."
            )
        yield from ((file.as_posix(), file) for file in files)


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, files in os.walk(path):
        folders[:] = sorted(name for name in folders if not _is_private(Path(folder, name)))
        yield from (
            file for name in sorted(files) if (file := Path(folder, name)).is_file() and not _is_private(file)
        )


def _is_private(path: Path) -> bool:
    is_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()
    return path.name.startswith(".") or path.name == "__pycache__" or is_run(path) or is_environment


def _written(files: dict[str, bytes], parent: Path) -> Path:
    """All workers of a node share one copy, which appears whole or not at all."""
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name} {len(content)} ".encode() + content)
    folder = parent / digest.hexdigest()[:32]
    if not folder.exists():
        parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            for name, content in files.items():
                Path(scratch, "code", name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, "code", name).write_bytes(content)
            with contextlib.suppress(OSError):  # Another worker was quicker.
                Path(scratch, "code").rename(folder)
    return folder
