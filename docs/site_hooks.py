"""MkDocs hooks that add the pages from outside docs/, and the reference from the docstrings."""

import inspect
import posixpath
import re
from importlib import import_module
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import fedspan
from fedspan.core.settings import Settings

ROOT = Path(__file__).parents[1]
#: The page of the site for each file outside docs/.
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "SECURITY.md": "security.md",
    "LICENSE": "licence.md",
    **{f"examples/{f.name}": f"examples/{f.name}.md" for f in (ROOT / "examples").glob("*.*")},
    **{f"benchmarks/{f.name}": f"benchmarks/{f.name}" for f in (ROOT / "benchmarks").glob("*.md")},
}
SOURCES = {page: source for source, page in OUTSIDE.items()}


def on_files(files, config):
    pages = {page: _as_markdown(ROOT / source) for source, page in OUTSIDE.items()}
    # The API page lists the public modules, each at the start of a row.
    modules = re.findall(r"^\| \[`(fedspan\.[\w.]+)`\]", (ROOT / "docs/api.md").read_text(), re.M)
    names = {module: import_module(module).__all__ for module in modules}
    for module, public in {"fedspan": dir(fedspan), **names}.items():
        homes = {
            n: getattr(getattr(import_module(module), n), "__module__", module) for n in public
        }
        entries = "".join(f"\n::: {home}.{name}\n" for name, home in homes.items())
        pages[f"reference/{module}.md"] = f"# {module}\n{entries}"
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    """Turn what is written for a repository's browser into what the site needs."""
    own = page.file.src_uri
    folder = posixpath.dirname(SOURCES.get(own, f"docs/{own}"))

    def on_the_site(link):
        target = posixpath.normpath(posixpath.join(folder, link[0]))
        if not (ROOT / target).exists():
            return link[0]
        found = OUTSIDE.get(target, target.removeprefix("docs/"))
        return posixpath.relpath(found, posixpath.dirname(own) or ".")

    markdown = re.sub(r"(?<=\]\()[\w./-]+(?=[)#])", on_the_site, markdown)
    # Python-Markdown would show the backslash of a bar that is escaped in a table's code.
    markdown = re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)
    return markdown.replace(' title="not run"', "")


class DeclaredSettings(griffe.Extension):
    """Take an estimator's signature and docstring from the class, which its settings complete."""

    def on_class_members(self, *, cls, **_):
        if cls.name not in dir(fedspan):
            return
        kind = getattr(fedspan, cls.name)
        if issubclass(kind, Settings) and cls.path == f"{kind.__module__}.{kind.__name__}":
            cls.docstring.value = _with_names_apart(kind.__doc__)
            parameters = [
                griffe.Parameter(
                    p.name, kind=griffe.ParameterKind[p.kind.name.lower()], default=repr(p.default)
                )
                for p in inspect.signature(kind).parameters.values()
            ]
            own = griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)
            init = griffe.Function("__init__", parameters=griffe.Parameters(own, *parameters))
            cls.set_member("__init__", init)


class SeveralNames(griffe.Extension):
    """Keep `a, b: text` in a docstring as two names. After a plain space, b would be a's type."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = _with_names_apart(obj.docstring.value)


def _with_names_apart(docstring):
    return re.sub(
        r"(?m)^ {4}(\w+, )+\w+:",
        lambda names: names[0].replace(", ", ",\N{NO-BREAK SPACE}"),
        docstring,
    )


def _as_markdown(file):
    text = file.read_text("utf-8")
    if file.suffix == ".md":
        return text
    return f"# {file.name}\n\n```{file.suffix[1:] or 'text'}\n{text}```\n"
