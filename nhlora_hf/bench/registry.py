"""Methods by name, for configs and for saved folders."""

from nhlora_hf.bench.baselines.cl_lora import CLLora
from nhlora_hf.bench.baselines.frozen import LinearProbe, RanPAC, SimpleCIL
from nhlora_hf.bench.baselines.lora import EWC, Lora, LwF
from nhlora_hf.bench.baselines.prompts import L2P, CodaPrompt, DualPrompt
from nhlora_hf.bench.baselines.replay import DERPP, ER, ICaRL
from nhlora_hf.bench.baselines.retraining import Joint, Retrain
from nhlora_hf.bench.method import METHODS, Method
from nhlora_hf.bench.representation.rehearsal import DER, LUMP, Co2L
from nhlora_hf.bench.representation.rehearsal_free import PNN, SI, CaSSLe, SSLFinetune
from nhlora_hf.errors import require, require_known
from nhlora_hf.tuner.config import PRESETS


def register_method(name: str, method: type[Method]) -> None:
    """Make a method available as `--method name`, in grids, and to `Classifier.load`.

    Args:
        name: Letters, digits, `_` and `-`.
        method: A subclass of `Method`.
    """
    require(name not in PRESETS, f"the name {name!r} is taken; choose another")
    METHODS.add(name, method)


def get_method(name: str) -> type[Method]:
    """The class of a registered method other than NH-LoRA.

    Args:
        name: As for `--method`.
    """
    require(name not in PRESETS, f"{name} is a PEFT adapter: use get_peft_model(model, NHLoraConfig.preset({name!r}))")
    require_known([name], [*PRESETS, *METHODS], "method")
    return METHODS[name]


SHIPPED: dict[str, type[Method]] = {
    "simplecil": SimpleCIL,
    "ranpac": RanPAC,
    "l2p": L2P,
    "coda_prompt": CodaPrompt,
    "cl_lora": CLLora,
    "lora": Lora,
    "joint": Joint,
    "retrain": Retrain,
    "linear_probe": LinearProbe,
    "dualprompt": DualPrompt,
    "ewc": EWC,
    "lwf": LwF,
    "er": ER,
    "derpp": DERPP,
    "icarl": ICaRL,
    "co2l": Co2L,
    "lump": LUMP,
    "cassle": CaSSLe,
    "ssl_finetune": SSLFinetune,
    "der": DER,
    "si": SI,
    "pnn": PNN,
}
for _name, _method in SHIPPED.items():
    register_method(_name, _method)
