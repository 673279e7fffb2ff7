"""The page of models' scores on tasks, or that part of a comparison's page."""

from matplotlib import colormaps
from matplotlib.lines import Line2D

from codistill.experiments.report.page import Page, plain_label
from codistill.experiments.scores import BASELINE, Scores

_ABOUT = (
    "Scores are percentages, as the mean and the standard deviation over seeds. The last row is "
    "for always giving the commonest training label, or for tossing a coin between minimal pairs."
)
_TASKS_IN_A_CHART = 8


def scores_page(title: str, scores: Scores) -> Page:
    _draw(page := Page(title, _ABOUT, scores.table()), scores)
    return page


def add_scores(page: Page, scores: Scores) -> None:
    page.add_table(_ABOUT, scores.table(), title="Downstream tasks")
    _draw(page, scores)


def _draw(page: Page, scores: Scores) -> None:
    caption = "Each bar is a mean, and each dot is a seed."
    palette = colormaps["tab10" if len(scores.models) <= 10 else "tab20"]
    colours = [palette(n % palette.N) for n in range(len(scores.models))]
    width, names = 0.8 / max(1, len(colours)), list(scores.tasks)
    for number, first in enumerate(range(0, len(names), _TASKS_IN_A_CHART)):
        tasks = names[first : first + _TASKS_IN_A_CHART]
        with page.chart(f"scores{number or ''}", "Scores by task", caption) as (panel,):
            for at, task in enumerate(tasks):
                for n, model in enumerate(scores.models):
                    if found := [100 * value for value in scores.values(model, task)]:
                        x = at - 0.4 + (n + 0.5) * width
                        panel.bar(x, sum(found) / len(found), width, color=colours[n])
                        panel.plot([x] * len(found), found, "k.", markersize=3)
                floor = 100 * scores.tasks[task].baseline
                panel.plot([at - 0.45, at + 0.45], [floor, floor], "k:")
            labels = [f"{plain_label(task, 14)}\n{scores.tasks[task].metric}" for task in tasks]
            panel.set_xticks(range(len(tasks)), labels)
            panel.set_ylabel("score, %")
            panel.grid(False, axis="x")
            keys = [Line2D([], [], color=colour, linewidth=8) for colour in colours]
            keys.append(Line2D([], [], color="black", linestyle=":"))
            legend = [plain_label(name) for name in (*scores.models, BASELINE)]
            panel.legend(keys, legend, loc="upper left", bbox_to_anchor=(1, 1))
    for name, summary in scores.tasks.items():
        page.add_text(f"{name}: {summary.about}.")
