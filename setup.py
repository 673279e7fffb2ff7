"""Metadata is in pyproject.toml. This adds the presets in bert/ to a built package."""

from pathlib import Path
from shutil import copytree

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPresets(build_py):
    def run(self) -> None:
        super().run()
        copytree("bert", Path(self.build_lib, "codistill", "presets"), dirs_exist_ok=True)


setup(cmdclass={"build_py": BuildWithPresets})
