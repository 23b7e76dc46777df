"""Sphinx's settings. Build with: python -m sphinx -W docs build/manual"""

from sphinx.util import logging

import compiler_testing

project = "compiler_testing"
extensions = ["sphinx.ext.autodoc"]
html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["tables.css"]
autodoc_member_order = "bysource"
# Links to the types of Python and torch would need the network.
nitpick_ignore_regex = [
    ("py:class", r"(collections|contextlib|os|pathlib|re|torch|typing|unittest)\..*"),
    ("py:class", r".*\.blocks\.F"),  # the type variable of decorators
]
python_maximum_signature_line_length = 100


def check_index(app, env):
    indexed = env.get_domain("py").objects
    for name in compiler_testing.__all__:
        if f"compiler_testing.{name}" not in indexed:
            logging.getLogger(__name__).warning("%s is public, but api.rst leaves it out", name)


def setup(app):
    app.connect("env-check-consistency", check_index)
