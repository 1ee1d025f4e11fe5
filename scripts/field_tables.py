"""The tables on the field protocols. Their minutes are the CPU time of the whole command."""

from statistics import fmean

from comparisons import FIELDS, percent, read

Table = list[list[str]]
COLUMNS = {
    "linear_probe": "`linear_probe`",
    "head": "`nhlora --effort head`",
    "nhlora": "`nhlora`",
    "rehearse": "`nhlora`, five old images a class",
    "retrain": "`retrain`",
}


def _final(run: str) -> float:
    return read(run)["final_accuracy"]


def _row(field: str, columns: tuple[str, ...]) -> list[str]:
    runs, seconds = [f"{field}-{column}" for column in columns], read("field_seconds")
    return [f"`{field}`", *(f"{percent(_final(run))} ({seconds[run] / 60:.0f})" for run in runs)]


def field(name: str, *columns: str) -> Table:
    return [["Accuracy, % (minutes)", *(COLUMNS[column] for column in columns)], _row(name, columns)]


def fields() -> Table:
    columns, (first, *others) = ("linear_probe", "head", "nhlora"), FIELDS[:5]
    means = [percent(fmean(_final(f"{name}-{column}") for name in FIELDS[:5])) for column in columns]
    return [*field(first, *columns), *(_row(name, columns) for name in others), ["mean", *means]]


def other_streams() -> Table:
    table = [["Accuracy of `nhlora`, %", "as its protocol", "in this stream"]]
    for name in ("pcb_defects", "plant_seedlings"):
        finals = (percent(_final(f"{name}-{run}")) for run in ("nhlora", "one_class"))
        table.append([f"`{name}`: two classes, then one a round", *finals])
    chained = read("grocery-chained")
    scored = zip(chained["accuracy_matrix"][-1], (task["test_images"] for task in chained["tasks"]), strict=True)
    for name, place in [("grocery", "first"), ("pcb_defects", "second"), ("plankton", "last")]:
        apart = read(f"{name}-nhlora")
        shares, images = zip(*(next(scored) for _ in apart["tasks"]), strict=True)
        figures = apart["final_accuracy"], fmean(shares, images)
        table.append([f"`{name}`, the {place} of three fields in one adapter", *map(percent, figures)])
    return table


def field_inference() -> Table:
    def row(run: str, operations: float, time: dict[str, float]) -> list[str]:
        return [f"`{run}`", f"{operations:.3f}", f"{time['ratio']:.2f}", f"{time['low']:.2f} to {time['high']:.2f}"]

    rows = [row(run, **own) for run, own in read("field_inference").items()]
    return [["Against the bare backbone", "Operations", "Time", "Range of the time"], *rows]


TABLES = (field, fields, field_inference, other_streams)
