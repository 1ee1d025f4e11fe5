"""The commands and their options. Nothing heavy is imported here, so that `--help` answers at once."""

import argparse
from pathlib import Path
from typing import Any

from nhlora_hf import __version__
from nhlora_hf.defaults import BACKENDS, DEFAULT_BASE, MAX_REVIEWED, PRECISIONS
from nhlora_hf.errors import require
from nhlora_hf.text import expand_home

ADAPTER = "a folder, user/repo or user/repo@task-003"
DATA = "a folder or zip with one subfolder a class, a label sheet, Parquet files, or a Hub id"
STYLE: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}


def _path(text: str) -> Path:
    """A shell leaves `~` alone in quotes and after `=`, and on Windows always."""
    return Path(expand_home(text))


def pairs(given: list[list[str]], flag: str) -> dict[str, str]:
    """The values of a repeated flag that takes two names."""
    found = {pair[0]: pair[1] for pair in given}
    require(len(found) == len(given), f"{flag} names a class twice; keep one of the two")
    return found


def add_rename(parser: argparse.ArgumentParser) -> None:
    text = "read this label of the data as that class; may repeat"
    parser.add_argument("--rename", nargs=2, action="append", default=[], metavar=("LABEL", "CLASS"), help=text)


def make_parser() -> argparse.ArgumentParser:
    """Each command's options carry `run`, which names its function as `module:function`."""
    parser = argparse.ArgumentParser(prog="nhlora", description="Teach a frozen ViT new classes, keeping no old image.")
    parser.add_argument("--version", action="version", version=f"nhlora-hf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: str, summary: str, adapter: bool = False, reports: bool = False) -> argparse.ArgumentParser:
        name = run.partition(":")[2]
        sub = commands.add_parser(name, help=summary, description=summary, epilog=KEY_HELP.get(name), **STYLE)
        sub.set_defaults(run=f"nhlora_hf.cli.{run}", parser=sub)
        if adapter:
            sub.add_argument("adapter", help=ADAPTER)
            sub.add_argument("--base_model", help="where the adapter's backbone is, if it has moved")
        if reports:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    def skipping(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--skip_unreadable", action="store_true", help="name unreadable files and go on")

    def data_format(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--format", metavar="NAME", help="a format of docs/data.md, if the data fits several")

    def reading(sub: argparse.ArgumentParser, splits: str = "test, else validation, else train") -> None:
        data_format(sub)
        sub.add_argument("--split", help=f"by default {splits}")
        sub.add_argument("--image_column", help="needed when more than one column fits")
        sub.add_argument("--label_column", help="needed when more than one column fits")
        skipping(sub)

    def force(sub: argparse.ArgumentParser, purpose: str) -> None:
        sub.add_argument("--force", action="store_true", help=purpose)

    def rate(sub: argparse.ArgumentParser, purpose: str) -> None:
        text = f"{purpose}, so that this share of known images is rejected too, such as 0.05"
        sub.add_argument("--reject_rate", type=float, metavar="P", help=text)

    def route(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--backend", choices=BACKENDS, default="auto", help="the runtime; auto is the fastest (auto)")
        text = "of the backbone; auto is the fastest that keeps the scores (auto, but float32 under --backend torch)"
        sub.add_argument("--precision", choices=PRECISIONS, help=text)

    command("demo:demo", "compare NH-LoRA with a frozen backbone and plain LoRA, in a few minutes")
    sub = command("train:train", "run a stream of tasks")
    sub.add_argument("config", nargs="+", type=_path, help="YAML files; later ones win")
    sub = command("grid:grid", "run the cells of a grid that have not finished")
    sub.add_argument("grid", type=_path, help="a YAML file")
    sub.add_argument("--output_dir", type=expand_home, help="each cell gets a folder in it (runs/GRID)")
    sub.add_argument("--data", nargs=2, action="append", default=[], metavar=("ID", "FOLDER"), help="a local copy")
    sub.add_argument("--index", type=int, help="run this cell alone, counting from 0")
    sub.add_argument("--list", action="store_true", help="show the cells and their status, and run nothing")
    sub = command("report:report", "compare runs, in tables and plots")
    sub.add_argument("runs", nargs="+", type=_path, help="run folders, folders of runs, or results files")
    sub.add_argument("--output_dir", type=_path, default=Path("report"), help="for the page and tables (report)")

    sub = command("learn:learn", "learn one task from your images")
    sub.add_argument("data", help=DATA)
    add_rename(sub)
    sub.usage = (
        "nhlora learn data --output_dir DIR [--adapter A | --base_model M] [--replace | --unlabeled] [--key value]"
    )

    sub = command("predict:predict", "label files or folders", adapter=True, reports=True)
    sub.add_argument("paths", nargs="+", type=_path, help="images, or folders, zips, sheets or tables of them")
    sub.add_argument("--top_k", type=int, default=1, help="how many classes to give for each image")
    sub.add_argument("--reject", action="store_true", help="give no label to an image unlike every class")
    rate(sub, "reject")
    sub.add_argument(
        "--only", nargs="+", metavar="CLASS", help="answer only with these classes; put it after the paths"
    )
    sub.add_argument("--heat_maps", type=_path, metavar="DIR", help="save a heat map of each image in this new folder")
    sub.add_argument("--csv", action="store_true", help="print a table, with a header")
    sub.add_argument("--image_column", help="needed when more than one column of a sheet or table fits")
    skipping(sub)
    route(sub)

    sub = command("evaluate:evaluate", "accuracy, and figures by class", adapter=True, reports=True)
    sub.add_argument("data", help=DATA)
    text = "exit with 3 if a class of this earlier adapter got significantly worse, or has no image to test"
    sub.add_argument("--against", metavar="OLD", help=text)
    text = "with --against: exit with 3 if a recall fell by more than this, such as 0.05, significant or not"
    sub.add_argument("--tolerance", type=float, help=text)
    text = "exit with 3 if a class's recall is below R; with --against, a new class's"
    sub.add_argument("--min_recall", type=float, metavar="R", help=text)
    sub.add_argument("--reject", action="store_true", help="score rejection too, on known and unknown classes")
    rate(sub, "score rejection")
    add_rename(sub)
    force(sub, "treat labels that are spelt almost like a class as other classes")
    reading(sub)
    route(sub)

    summary = "write a page of errors and wrong labels, or of candidate classes"
    sub = command("evaluate:review", summary, adapter=True)
    sub.add_argument("data", help=f"{DATA}; or images without labels")
    sub.add_argument("--output_dir", type=_path, required=True, help="a new or empty folder")
    sub.add_argument("--unlabeled", action="store_true", help="read no label, and take no subfolder for a class")
    sub.add_argument("--max_images", type=int, default=MAX_REVIEWED, help="the most that the page shows (%(default)s)")
    reading(sub)

    command("editing:inspect", "classes, tasks, slots and planner decisions", adapter=True, reports=True)
    sub = command("editing:edit", "rename, merge or retire classes", adapter=True)
    sub.add_argument("--output_dir", type=_path, required=True, help="a new or empty folder")
    sub.add_argument("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"))
    sub.add_argument("--merge", nargs=2, action="append", default=[], metavar=("CLASS", "INTO"))
    sub.add_argument("--retire", nargs="+", action="extend", default=[], metavar="CLASS")

    sub = command("editing:forget", "take out some images, or all that one version added", adapter=True)
    sub.add_argument("data", nargs="?", help=f"the images to take out: {DATA}")
    sub.add_argument("--version", metavar="V", help=f"take out what this earlier version added: {ADAPTER}")
    sub.add_argument("--parent", help="the version before that one, if it is not found")
    sub.add_argument("--output_dir", type=_path, required=True, help="a new or empty folder")
    sub.add_argument("--image_column", help="needed when more than one column fits")
    data_format(sub)
    skipping(sub)

    sub = command("editing:diff", "what differs between two versions", adapter=True, reports=True)
    sub.add_argument("other", help="the second version, likewise")
    sub.add_argument("data", nargs="?", type=_path, help="images; those that get another answer are listed")
    sub.add_argument("--image_column", help="needed when more than one column of a sheet or table fits")

    summary = "fit the scores and rejection thresholds to images from where the classifier is used"
    sub = command("editing:calibrate", summary, adapter=True)
    sub.add_argument("data", help=f"labelled images that were never learnt: {DATA}")
    sub.add_argument("--output_dir", type=_path, required=True, help="a new or empty folder")
    add_rename(sub)
    reading(sub, "validation, else train")

    sub = command("editing:combine", "make one adapter from several that grew apart")
    sub.add_argument("adapters", nargs="+", metavar="adapter", help=f"two or more, each {ADAPTER}")
    sub.add_argument("--output_dir", type=_path, required=True, help="a new or empty folder")
    sub.add_argument("--parent", action="append", default=[], help="a common ancestor, if it is not found; may repeat")
    sub.add_argument(
        "--images", type=expand_home, help="images that the adapters share, or that show how features move"
    )
    sub.add_argument("--image_column", help="needed when more than one column of a sheet or table fits")
    skipping(sub)
    data_format(sub)
    force(sub, "combine despite stale class means, a repeated round or nearly equal names")
    sub.add_argument("--base_model", help="where the adapters' backbone is, if it has moved")

    sub = command("publishing:export", "write one ONNX model, with a handler.py that needs no torch", adapter=True)
    sub.add_argument("--output_dir", type=_path, required=True, help="a new or empty folder")
    rate(sub, "set the output `rejected`")
    sub.add_argument("--precision", choices=["float32", "int8"], default="float32", help="of the backbone (float32)")
    text = "images, or folders of them, on which to compare the export with the adapter in float32"
    sub.add_argument("--check_on", nargs="+", type=_path, metavar="PATH", help=text)
    force(sub, "keep an int8 model that fails its check")

    sub = command("serve:serve", "answer over HTTP, from an adapter or an exported folder", adapter=True)
    sub.add_argument("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    sub.add_argument("--port", type=int, default=8000, help="0 takes a free one (%(default)s)")
    sub.add_argument("--token", help="require this bearer token; NHLORA_TOKEN keeps it out of the process list")
    sub.add_argument("--no_token", action="store_true", help="allow anyone who can reach --host to use the server")
    sub.add_argument("--heic", action="store_true", help="decode HEIC uploads too")
    sub.add_argument("--top_k", type=int, default=5, help="classes in a reply, unless the request says (%(default)s)")
    sub.add_argument("--reject", action="store_true", help="give no label to an image unlike every class")
    rate(sub, "reject")
    route(sub)
    for flag, kind, default, text in [
        ("reload_seconds", float, 2, "between two looks for a new version; 0 never looks"),
        ("max_body_mb", float, 32, "a longer request gets 413"),
        ("max_megapixels", float, 64, "a larger image gets 413"),
        ("max_queue", int, 64, "requests at once; one more gets 503"),
        ("max_batch", int, 8, "images that are scored together"),
    ]:
        sub.add_argument(f"--{flag}", type=kind, default=default, metavar="N", help=f"{text} ({default})")

    sub = command("serve:studio", "teach, correct and compare models in the browser")
    sub.add_argument("folder", type=_path, help="the project; it is made if it does not exist")
    sub.add_argument("--port", type=int, default=8000, help="0 takes a free one (%(default)s)")
    sub.add_argument("--no_browser", action="store_true", help="only print the address")
    sub.add_argument(
        "--base_model", default=DEFAULT_BASE, help="for a first version: a folder or a Hub id (%(default)s)"
    )
    sub.add_argument("--image_size", type=int, help="for a first version: the side that photos are resized to")

    sub = command("publishing:push", "publish a commit and a tag for each task")
    sub.add_argument("source", type=expand_home, help="an adapter, a run folder or an exported folder")
    sub.add_argument("repo", help="user/repo")
    sub.add_argument("--public", action="store_true", help="publish to a public repository")
    sub.add_argument("--learnable", action="store_true", help="include the continual state in a public push")
    force(sub, "publish classes or additions of fewer than five images")
    sub.add_argument("--license", help="for the card, such as apache-2.0; a first card takes the base model's")
    return parser


# What `--help` says of config keys. `Settings` reads them, so argparse does not know them.
LEARN = """\
the round:
  --output_dir DIR         a new or empty folder for the adapter; only a dry run needs none
  --adapter A              learn on from this folder, user/repo or user/repo@task-003
  --multi_label            an image may have any number of labels
  --normal CLASS           this class holds good images; predict then flags those that are unlike them
  --replace                classes that return first forget what they were taught
  --unlabeled              adapt the adapter's classes to these images, and read no label
  --rehearse DATA          old images that you still have, to train on too; none is stored
  --hold_back false        train on every image, and check none
  --drop_suspects          leave out the images whose labels are probably wrong
  --trust_labels           learn a batch that the adapter takes for another class, such as its own mistakes
  --precision P            float32, bfloat16, or auto: the fastest that the hardware has units for (auto)
"""
STREAM = """\
the stream:
  --dataset DATA           a folder, a zip, a label sheet or a Hub id
  --num_tasks N            split the classes into this many tasks
  --task_column NAME       instead, one task for each value of this column
  --eval_split NAME        by default test, else validation
  --validation_fraction F  instead, evaluate on this share of the training images
  --rehearse_per_class N   each task also reads this many images of every earlier class
  --method NAME            nhlora, or another method
  --output_dir DIR         the run folder
"""
DEMO = f"""\
the demo, which needs the extra `bench`:
  --output_dir DIR         keep NH-LoRA's run and the picture here; by default only the picture is kept, in this folder
  --base_model M           a folder or a Hub id ({DEFAULT_BASE})
  --image_size N           the side that images are resized to, a multiple of the patch size (56)
  --max_train_per_class N  train on fewer images (50)
  --max_eval_per_class N   test on fewer images (35)
  --num_train_epochs N     passes over each task's images, for NH-LoRA and plain LoRA
  --seed N                 for all that is random in training
  --dry_run                describe the tasks, and write nothing

The images and the methods are fixed. To choose your own, use `nhlora train`.
"""
SHARED = f"""
the data:
  --dry_run                say what was found, and write nothing
  --format NAME            a format of docs/data.md, if the data fits several
  --force                  go on after a check of the labels has stopped the command
  --skip_unreadable        name damaged images and go on
  --image_column NAME      needed when more than one column fits
  --label_column NAME      likewise
  --bit_depth N            the bits that 16-bit files use (found from the first images)

the model, which an adapter keeps:
  --base_model M           a folder or a Hub id ({DEFAULT_BASE})
  --image_size N           the side that images are resized to, a multiple of the patch size

training:
  --effort E               head: train nothing, in one pass; full: always train hard; auto: the images decide (auto)
  --num_train_epochs N     passes over each task's images
  --learning_rate R        of the low-rank updates
  --seed N                 for all that is random
  --use_cpu                leave the GPU alone
  --resume true            go on after a crash, or start if there was none

"""
OTHERS = """\
Any config key follows as --key value, and a method's own as --method_args.key value.
docs/configuration.md lists them all."""

# By command. The others take no config keys.
KEY_HELP = {
    "learn": LEARN + SHARED + OTHERS,
    "train": STREAM + SHARED + OTHERS,
    "demo": DEMO + OTHERS,
    "grid": OTHERS,
}
