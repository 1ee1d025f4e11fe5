"""The tables on the field protocols. Their minutes are the CPU time of the whole command."""

from collections.abc import Sequence
from statistics import fmean

from comparisons import RESULTS, percent, read

Table = list[list[str]]
EARLIER_FIELDS = ("pcb_defects", "plant_seedlings", "skin_lesions", "plankton", "grocery")
FIELDS = ("pcb_anywhere", *EARLIER_FIELDS)
COLUMNS = {
    "linear_probe": "`linear_probe`",
    "head": "`nhlora --effort head`",
    "nhlora": "`nhlora`",
    "retrain": "`retrain`",
}


def _final(run: str) -> float:
    return read(run)["final_accuracy"]


def _is_recorded(run: str) -> bool:
    return (RESULTS / f"{run}.json").exists()


def _cell(run: str) -> str:
    return f"{percent(_final(run))} ({read('field_seconds')[run] / 60:.0f})" if _is_recorded(run) else "not run"


def _mean(column: str, names: Sequence[str] = EARLIER_FIELDS) -> str:
    runs = [f"{name}-{column}" for name in names]
    return percent(fmean(map(_final, runs))) if all(map(_is_recorded, runs)) else ""


def fields(*columns: str) -> Table:
    rows = [[f"`{name}`", *(_cell(f"{name}-{column}") for column in columns)] for name in FIELDS]
    header = ["Accuracy, % (minutes)", *(COLUMNS[column] for column in columns)]
    means = {"mean of the last five": EARLIER_FIELDS, "mean of all six": FIELDS}
    return [header, *rows, *([title, *(_mean(column, names) for column in columns)] for title, names in means.items())]


def field_replay() -> Table:
    runs = [f"{name}-er" for name in EARLIER_FIELDS]
    ours = [read(run)["calibrated_head"]["final_accuracy"] for run in runs]
    return [
        ["Accuracy of `er`, % (minutes)", *(f"`{name}`" for name in EARLIER_FIELDS), "mean"],
        ["its own head", *map(_cell, runs), _mean("er")],
        ["our head", *map(percent, [*ours, fmean(ours)])],
    ]


def chained_fields() -> Table:
    chained = read("grocery-chained")
    scored = zip(chained["accuracy_matrix"][-1], (task["test_images"] for task in chained["tasks"]), strict=True)
    names, figures = ("grocery", "pcb_defects", "plankton"), []
    for name in names:
        shares, images = zip(*(next(scored) for _ in read(f"{name}-nhlora")["tasks"]), strict=True)
        figures.append(percent(fmean(shares, images)))
    return [["In one adapter", *(f"`{name}`" for name in names)], ["accuracy, %", *figures]]


def rounds() -> Table:
    found = read("rounds")
    rows = {
        "`--effort head` in every round": [_final(f"{name}-head") for name in FIELDS],
        "`--effort head` after the first round": [found[name]["head"] for name in FIELDS],
        "the default": [_final(f"{name}-nhlora") for name in FIELDS],
        "rehearsing 5 images per class": [found[name]["rehearse_5"] for name in FIELDS],
        "rehearsing all old images": [found[name].get("rehearse_all") for name in FIELDS],
    }
    table = [["Accuracy, %", *(f"`{name}`" for name in FIELDS), "mean"]]
    for title, shares in rows.items():
        mean = "" if None in shares else percent(fmean(shares))
        table.append([title, *("" if share is None else percent(share) for share in shares), mean])
    return table


def seeds() -> Table:
    shares = [_final("pcb_anywhere-nhlora"), *read("seeds").values()]
    header = ["Seed and class order", "42 and 1993", "1 and 1", "2 and 2", "mean"]
    return [header, ["`nhlora` on `pcb_anywhere`, %", *map(percent, [*shares, fmean(shares)])]]


def paper(*protocols: str) -> Table:
    found = read("ablations")
    return [
        ["Final accuracy, %", *(f"`{name}`" for name in protocols)],
        ["`nhlora`", *(percent(_final(f"{name}-nhlora")) for name in protocols)],
        ["`nhlora_paper`", *(percent(found[f"{name}-nhlora_paper"]) for name in protocols)],
    ]


def ablations() -> Table:
    """One row for each run that is named `ablation-PROTOCOL-CONFIG`."""
    runs = {tuple(name.split("-")[1:]): own for name, own in read("ablations").items() if name.startswith("ablation-")}
    rows = [
        [
            f"`{protocol}`",
            config if config == "default" else "`--effort head`" if config == "head" else f"`{config}`",
            percent(own),
        ]
        for (protocol, config), own in runs.items()
    ]
    return [["Protocol", "Ablation", "Final accuracy, %"], *rows]


def calibrated() -> Table:
    found = read("corrections")["calibration"]["grocery"]
    rows = {"known images rejected, asking for 5%": "rejected", "expected calibration error": "error"}
    return [["In %", *found], *([title, *(percent(own[key]) for own in found.values())] for title, key in rows.items())]


def catch_all() -> Table:
    found = read("corrections")["catch_all"]["grocery"]
    return [["Six products, learnt", *found], ["recall, %", *(percent(fmean(own)) for own in found.values())]]


def forgetting() -> Table:
    found = read("corrections")["forgetting"]["grocery"]
    return [["The batch was", *found], ["accuracy, %", *map(percent, found.values())]]


def batch_check() -> Table:
    found = read("corrections")["batch_check"]
    rows = [
        [kind, *(f"{own[kind]} of {own['deliveries']}" for own in found.values())] for kind in ("mislabelled", "good")
    ]
    return [["Deliveries stopped", *(f"`{name}`" for name in found)], *rows]


def field_inference() -> Table:
    def row(run: str, operations: float, time: dict[str, float]) -> list[str]:
        return [f"`{run}`", f"{operations:.3f}", f"{time['ratio']:.2f}", f"{time['low']:.2f} to {time['high']:.2f}"]

    rows = [row(run, **own) for run, own in read("field_inference").items()]
    return [["Against the bare backbone", "Operations", "Time", "Range of the time"], *rows]


TABLES = (
    fields,
    field_inference,
    field_replay,
    chained_fields,
    rounds,
    seeds,
    paper,
    ablations,
    calibrated,
    catch_all,
    forgetting,
    batch_check,
)
