"""A comparison as one web page that needs no other file and no script."""

from pathlib import Path

import jinja2

from mixq_onnx.comparison import charts, figures
from mixq_onnx.comparison.report import Report, ranked
from mixq_onnx.support.version import VERSION


def render(comparison: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = figures.percent
    return environment.get_template("page.html").render(
        comparison=comparison,
        version=VERSION,
        output_table=figures.output_table(list(comparison.outputs.values())),
        worst_table=figures.worst_table(list(comparison.outputs.values())),
        task_tables=figures.task_tables(comparison),
        rerouting=figures.rerouting_text(comparison),
        parting=figures.parting,
        ranked=ranked,
        charts=charts,
    )
