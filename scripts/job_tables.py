"""The tables on several labels, good samples only, and the studio."""

from statistics import fmean

from comparisons import percent, read

Table = list[list[str]]
WAYS = {
    "logistic regression": "logistic regression on all embeddings, tuned on `validation`",
    "one round": "`--multi_label`",
    "trained": "with `--effort full`",
    "three rounds": "three rounds of two labels, on the same images",
    "three rounds of other images": "three rounds of two labels, each on a third of the images",
}


def several_labels() -> Table:
    found = read("jobs")["labels"]
    rows = [
        [title, percent(found[key]["mean_average_precision"]), percent(found[key].get("f1"))]
        for key, title in WAYS.items()
    ]
    return [["`voc6`", "mAP, %", "mean F1, %"], *rows]


def good_samples() -> Table:
    found = read("jobs")["good"]

    def shares(key: str, weight: str | None = None) -> list[str]:
        values = [own[key] for own in found.values()]
        return list(
            map(percent, [*values, fmean(values, (weight and [own[weight] for own in found.values()]) or None)])
        )

    def sizes(key: str) -> list[str]:
        return [*(f"{own[key] / 1e6:.1f}" for own in found.values()), ""]

    return [
        ["", *(f"`{name}`" for name in found), "all"],
        ["AUROC of `--normal`, %", *shares("auroc")],
        ["AUROC of stored patches, %", *shares("patches_auroc")],
        ["false alarms when asking for 5%", *shares("false_alarms", "good_images")],
        ["defects caught at that rate, %", *shares("defects_caught", "defect_images")],
        ["the adapter, MB", *sizes("bytes")],
        ["the stored patches, MB", *sizes("patches_bytes")],
    ]


def unnamed_defects() -> Table:
    rows = [
        [f"`{name}`", *map(percent, [*own["auroc"], own["named_accuracy"]])]
        for name, own in read("jobs")["unnamed"].items()
    ]
    return [["In %", "AUROC on unnamed classes, before", "after", "accuracy on the named ones"], *rows]


def job_inference() -> Table:
    rows = [
        [f"`{name}`", f"{own['ratio']:.2f}", f"{own['largest_change']:.0e}"]
        for name, own in read("jobs")["inference"].items()
    ]
    return [["Adapter of", "Time against the bare backbone", "Largest difference of an exported score"], *rows]


def studio() -> Table:
    large, small = read("studio").values()
    rows = {
        "the slowest screen opens, with 20,000 images in 200 classes": max(
            *large["idle"].values(), *large["while_scoring"].values()
        ),
        "the same, during a round": max(large["while_learning"].values()),
        "a round of 20 photos in that project": large["round_seconds"],
        "a round of 20 photos, on DINOv2-small with 40 classes": small["round_seconds"],
        "their forward passes alone": small["forward_seconds"],
        "the head's refit alone": small["refit_seconds"],
    }
    return [["The studio", "Seconds"], *([title, f"{seconds:.1f}"] for title, seconds in rows.items())]


TABLES = (several_labels, good_samples, unnamed_defects, job_inference, studio)
