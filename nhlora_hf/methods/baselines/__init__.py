"""The methods that NH-LoRA is compared with. Importing this registers them."""

from nhlora_hf.methods.baselines.cl_lora import CLLora
from nhlora_hf.methods.baselines.coda_prompt import CodaPrompt
from nhlora_hf.methods.baselines.derpp import DERPP
from nhlora_hf.methods.baselines.dualprompt import DualPrompt
from nhlora_hf.methods.baselines.er import ER
from nhlora_hf.methods.baselines.ewc import EWC
from nhlora_hf.methods.baselines.icarl import ICaRL
from nhlora_hf.methods.baselines.joint import Joint
from nhlora_hf.methods.baselines.l2p import L2P
from nhlora_hf.methods.baselines.linear_probe import LinearProbe
from nhlora_hf.methods.baselines.lora import Lora
from nhlora_hf.methods.baselines.lwf import LwF
from nhlora_hf.methods.baselines.ranpac import RanPAC
from nhlora_hf.methods.baselines.retrain import Retrain
from nhlora_hf.methods.baselines.simplecil import SimpleCIL
from nhlora_hf.methods.registry import register_method

register_method("simplecil", SimpleCIL)
register_method("ranpac", RanPAC)
register_method("l2p", L2P)
register_method("coda_prompt", CodaPrompt)
register_method("cl_lora", CLLora)
register_method("lora", Lora)
register_method("joint", Joint)
register_method("retrain", Retrain)
register_method("linear_probe", LinearProbe)
register_method("dualprompt", DualPrompt)
register_method("ewc", EWC)
register_method("lwf", LwF)
register_method("er", ER)
register_method("derpp", DERPP)
register_method("icarl", ICaRL)
