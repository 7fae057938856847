"""Builds of the kernels that compile no file twice, and leave the cores to tests with timeouts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[2]
# A prefix for long commands that nothing waits on with a short timeout.
IN_SPARE_TIME = ("nice", "-n", "19")


def copy_checkout(folder):
    # Other tests write bytecode and caches meanwhile, under names that soon vanish.
    ignore = shutil.ignore_patterns(".git", ".venv*", ".wheels", ".hypothesis", ".*_cache", "__pycache__", "build")
    return shutil.copytree(ROOT, folder, ignore=ignore)


def with_ccache(folder):
    """The environment for a build of sources within `folder`.

    ccache gives an object again only for the same compiler, flags and preprocessed source, which includes its paths.
    Within `folder` it makes those relative, so they are equal wherever a build folder is `build` in its sources.
    """
    caching = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(folder), "SKBUILD_BUILD_DIR": "build"}
    return os.environ | caching | {"TMPDIR": str(folder)}  # where pip clones


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def build(folder, *definitions):
    """A copy of the package in `folder`, with its kernels built by these CMake definitions."""
    shutil.copytree(ROOT / "src/baton", folder / "baton", ignore=shutil.ignore_patterns("*.so", "*.pyc.*"))
    common = [f"nanobind_DIR={nanobind.cmake_dir()}", f"Python_EXECUTABLE={sys.executable}"]
    flags = [f"-D{definition}" for definition in (*common, "CMAKE_COMPILE_WARNING_AS_ERROR=ON", *definitions)]
    source, environment = copy_checkout(folder / "source"), with_ccache(folder)
    run("cmake", "-S", source, "-B", source / "build", *flags, env=environment)
    run(*IN_SPARE_TIME, "cmake", "--build", source / "build", "--parallel", os.cpu_count(), env=environment)
    [module] = (source / "build").glob("_native*.so")
    shutil.copy(module, folder / "baton/backends/cpu/_native.so")


def run_backend_tests(python, paths, arguments, **environment):
    """Without `site`, so that the installed Baton cannot stand in for the copy."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **environment}
    pytest_flags = ["-q", "-p", "no:cacheprovider", "--confcutdir", "tests/backends", "--timeout", "2000"]
    run(*python, "-S", "-m", "pytest", *pytest_flags, *arguments, cwd=ROOT, env=environment)
