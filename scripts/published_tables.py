"""Our figures on whole data sets, beside those that others have published. docs/results.md names the sources."""

from comparisons import read

from nhlora_hf.bench.report.tables import Table

# A row's figure is the name of one of our runs, or a published final accuracy in percent.
ROWS: dict[str, list[tuple[str, str | float, str]]] = {
    "CIFAR-100 in 10 tasks, on ViT-B/16-IN21K": [
        ("**`simplecil`**", "whole_cifar100-simplecil", "no training"),
        ("**`nhlora --effort head`**", "whole_cifar100-head", "no training"),
        ("**`nhlora --effort head`**", "whole_cifar100-head_fifth", "no training; 20% of the training set"),
        ("**`nhlora`**", "whole_cifar100-nhlora", "20% of the training set, last 6 blocks, 1 epoch per task"),
        ("**`nhlora`**, 0.2.0", "cut_cifar100-nhlora", "the same, but 6% of the training set and 20% of the test set"),
        ("SimpleCIL", 81.28, "no training; 20 tasks"),
        ("ridge on 10,000 random features", 89.0, "RanPAC's ablation; no training, and no crop"),
        ("SLCA", 91.53, "all weights train, 20 epochs per task; normalised pixels; three orders"),
        ("RanPAC", 92.2, "adapters in all blocks train on task 1, 20 epochs; no crop"),
    ],
    "CUB in 10 tasks, on DINOv2-B": [
        ("**`nhlora --effort head`**", "whole_cub200_dinov2-head", "no training"),
        ("**`nhlora`**", "whole_cub200_dinov2-nhlora", "last 6 blocks, 1 epoch per task"),
        (
            "**`nhlora`**, 0.2.0",
            "cut_cub200_dinov2-nhlora",
            "the same, but 43% of the training set and 35% of the test set",
        ),
        ("AnaCP", 90.48, "adapters train on task 1, 10 epochs; three other orders; the mean over tasks"),
        ("class means", 86.95, "AnaCP's ablation"),
        ("ridge on 5,000 random features", 89.75, "AnaCP's ablation"),
    ],
    "CUB in 20 tasks, on ViT-B/16-IN21K": [
        ("**`simplecil`**", "whole_cub200-simplecil", "no training"),
        ("**`nhlora --effort head`**", "whole_cub200-head", "no training"),
        ("**`nhlora`**", "whole_cub200-nhlora", "last 6 blocks, 1 epoch per task"),
        ("SimpleCIL", 86.77, "another split, with 9,430 training images to our 5,994"),
        ("MOS", 90.12, "that split; an adapter for each task, 10 epochs; several passes per prediction"),
    ],
}


def published() -> Table:
    table = [["Benchmark", "Method, ours in bold", "Final accuracy, %", "Protocol"]]
    for protocol, rows in ROWS.items():
        for index, (method, figure, remark) in enumerate(rows):
            shown = f"**{100 * read(figure)['final_accuracy']:.2f}**" if isinstance(figure, str) else str(figure)
            table.append(["" if index else protocol, method, shown, remark])
    return table
