from pathlib import Path

from setuptools import setup
from setuptools.command.sdist import sdist


class SdistWithoutTests(sdist):
    """Ships no tests. By default it would ship a few, which cannot run without the rest of a clone."""

    def make_release_tree(self, base_dir, files):
        super().make_release_tree(base_dir, [file for file in files if Path(file).parts[0] != "tests"])


setup(cmdclass={"sdist": SdistWithoutTests})
