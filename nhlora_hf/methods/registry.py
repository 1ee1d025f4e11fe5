"""Methods by name, for configs and for saved folders."""

import re

from nhlora_hf.errors import require, require_known
from nhlora_hf.methods.method import Method
from nhlora_hf.tuner.config import PRESETS

METHODS: dict[str, type[Method]] = {}


def register_method(name: str, method: type[Method]) -> None:
    """Make `method` available as `--method name`, in grids, and to `Classifier.load`."""
    require(isinstance(method, type) and issubclass(method, Method), f"{method!r} is not a subclass of Method")
    require(re.fullmatch(r"[\w-]+", name), f"a method's name takes letters, digits, _ and -, not {name!r}")
    taken = METHODS.get(name, method)
    # A notebook's cell may run twice.
    again = (taken.__module__, taken.__qualname__) == (method.__module__, method.__qualname__)
    require(name not in PRESETS and again, f"the name {name!r} is taken; choose another")
    METHODS[name] = method


def get_method(name: str) -> type[Method]:
    """The class of a registered method other than NH-LoRA."""
    require(name not in PRESETS, f"{name} is a PEFT adapter: use get_peft_model(model, NHLoraConfig.preset({name!r}))")
    require_known([name], [*PRESETS, *METHODS], "method")
    return METHODS[name]


def name_of(method: Method) -> str:
    kind = type(method)
    return next((name for name, known in METHODS.items() if known is kind), kind.__name__)
