"""A page of charts and a table. It holds no script, and loads nothing."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from codistill.errors import InputError
from codistill.storage.local import atomic

MOST_POINTS = 500
"""On one curve. That is about one for each pixel, and it bounds the page's size."""

_GENERATOR = '<meta name="generator" content="codistill">'
_STYLE = {
    "text.parse_math": False,  # A name with dollar signs is not TeX.
    "svg.fonttype": "none",  # The browser's fonts cover every script.
    "svg.hashsalt": "codistill",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "font.family": ["DejaVu Sans", "sans-serif"],
}
_CSS = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 64rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ddd; text-align: right }
td + td { white-space: nowrap }
tr > :first-child { text-align: left }
h2 { margin: 2.5rem 0 0 }
img { max-width: 100% }
"""


def plain_label(name: str, most: int = 40) -> str:
    """A user's name for something, fit for a chart. Paths differ at their ends, so those stay."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


class Page:
    def __init__(self, title: str, about: str, table: Sequence[Sequence[str]]) -> None:
        self.title, self.pictures, self.body = title, dict[str, bytes](), list[str]()
        self.add_table(about, table)

    def add_text(self, text: str) -> None:
        self.body.append(f"<p>{escape(text)}</p>")

    def add_table(self, about: str, table: Sequence[Sequence[str]], title: str = "") -> None:
        rows = (
            "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(["th"] + ["td"] * len(table), table, strict=False)
        )
        cells = "\n".join(f"<tr>{row}</tr>" for row in rows)
        self.body += [f"<h2>{escape(title)}</h2>"] * bool(title)
        self.add_text(about)
        self.body.append(f"<div><table>\n{cells}\n</table></div>")

    @contextmanager
    def chart(self, name: str, title: str, caption: str, panels: int = 1) -> Iterator[list[Axes]]:
        """What is drawn on these axes becomes a section of the page, and `name`.png."""
        rows, columns = (2, 2) if panels == 4 else (1, panels)
        svg, png = io.BytesIO(), io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure((10, 3.6 * rows), layout="constrained")
            yield list(figure.subplots(rows, columns, squeeze=False).flat)
            figure.savefig(svg, format="svg", metadata={"Date": None})
            figure.savefig(png, format="png", dpi=110)
        self.pictures[f"{name}.png"] = png.getvalue()
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
        self.body += [
            f"<h2>{escape(title)}</h2>\n<p>{escape(caption)}</p>",
            f'<img alt="{escape(title)}" src="{source}">',
        ]

    def write(self, folder: Path) -> Path:
        """An earlier report is replaced, and nothing else is."""
        index, title = folder / "index.html", escape(self.title)
        if not (index.is_file() and _GENERATOR.encode() in index.read_bytes()):
            for name in (name for name in (index.name, *self.pictures) if (folder / name).exists()):
                raise InputError(f"{folder / name} is not a report's; choose another --output_dir")
        head = [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f"{_GENERATOR}\n<title>{title}</title>\n<style>{_CSS}</style>\n<h1>{title}</h1>",
        ]
        text = "\n".join([*head, *self.body, "</html>\n"]).encode(errors="replace")
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in ({index.name: text} | self.pictures).items():
            with atomic(folder / name) as scratch:
                scratch.write_bytes(content)
        return index
