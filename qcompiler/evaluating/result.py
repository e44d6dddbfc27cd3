"""What `evaluate` returns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from qcompiler.evaluating.rows import BAD_LAYER_DB, Row, best_text, ranked_by
from qcompiler.files import AnyPath, check_outputs, save
from qcompiler.kinds import CSV, PAGE
from qcompiler.report.markup import card, tag
from qcompiler.report.records import Records, cell_text
from qcompiler.report.text import counted, printable

if TYPE_CHECKING:
    from qcompiler.evaluating.recipe import Recipe
    from qcompiler.report.page import Plot

_SHOWN = (
    *("model", "quality", "is_best", "snr_db", "cosine", "top1_agreement", "accuracy"),
    *("accuracy_low", "accuracy_high", "metric", "latency_ms", "size_bytes", "partitions"),
    "first_bad_node",
)


class Evaluation(Records):
    """A row for the reference, then one for each variant. `layers` has a row for each tensor."""

    def __init__(
        self,
        rows: Iterable[Row],
        layers: Iterable[Row],
        title: str,
        remarks: Sequence[str] = (),
        sources: Sequence[AnyPath] = (),
    ) -> None:
        super().__init__(rows, _SHOWN)
        self.layers = Records(layers)
        self._title, self._remarks, self._sources = title, remarks, sources

    @property
    def best(self) -> Row | None:
        """The variant to ship, unless all are ruined or have failed."""
        return next((row for row in self if row["is_best"]), None)

    def __str__(self) -> str:
        notes = map(printable, self._notes())
        return "\n".join((printable(self._title), "", super().__str__(), "", *notes))

    def _repr_html_(self) -> str:
        return card(tag("h3", self._title), self._overview())

    def plot_tradeoff(self) -> "Plot":
        """Draw each model's score against its latency."""
        from qcompiler.report import evaluation, page

        return page.Plot("score against latency", evaluation.tradeoff(self, ranked_by(self)))

    def plot_layers(self) -> "Plot":
        """Draw each variant's signal to noise along the reference's nodes."""
        from qcompiler.report import evaluation, page

        figure = evaluation.along_layers(self, self.layers, BAD_LAYER_DB)
        return page.Plot("error along the layers", figure)

    def save_csv(self, path: AnyPath) -> None:
        check_outputs([(path, CSV)], self._sources)
        super().save_csv(path)

    def save_html(self, path: AnyPath, recipe: "Recipe | None" = None) -> None:
        """Write one page that needs no network, with the table, both plots and the layers."""
        from qcompiler.report.evaluation import evaluation_page

        check_outputs([(path, PAGE)], self._sources)
        sections: dict[str, Any] = {
            "Models": self._overview(),
            "Choice": self.plot_tradeoff(),
            **({"Error": self.plot_layers()} if self.layers else {}),
            **({"Recipe": recipe._html()} if recipe else {}),
            **({"Layers": self.layers._html(is_linked=False)} if self.layers else {}),
        }
        save(path, PAGE, [evaluation_page(self._title, sections).encode()])

    def _overview(self) -> object:
        return self._html(), tag("div.split", (tag("p", note) for note in self._notes()))

    def _notes(self) -> Iterator[str]:
        for row in self[1:]:
            name, node = row["model"], row["first_bad_node"]
            if row["error"]:
                yield f"{name} failed: {row['error']}"
            elif node is not None:
                layer = next(x for x in self.layers if (x["model"], x["node"]) == (name, node))
                clean = layer["isolated_snr_db"]
                cause = (
                    "" if clean is None else f", and {cell_text('_db', clean)} from clean inputs"
                )
                yield (
                    f"{name} departs from the reference at its node {node} ({layer['op']}): "
                    f"{cell_text('_db', layer['snr_db'])}{cause}."
                )
            if row["cpu_nodes"]:
                yield f"{name} leaves {counted(row['cpu_nodes'], 'node')} to the CPU."
        yield from self._remarks
        if self.best:
            yield best_text(self.best, self)
        elif any(row["quality"] == "ruined" for row in self):
            yield "No variant is usable: --recipe (find_recipe) looks for one that is."
