"""Methods that learn features from two views of each image. Importing this registers them."""

from nhlora_hf.methods.registry import register_method
from nhlora_hf.methods.representation.cassle import CaSSLe
from nhlora_hf.methods.representation.co2l import Co2L
from nhlora_hf.methods.representation.der import DER
from nhlora_hf.methods.representation.lump import LUMP
from nhlora_hf.methods.representation.pnn import PNN
from nhlora_hf.methods.representation.si import SI
from nhlora_hf.methods.representation.ssl_finetune import SSLFinetune

register_method("co2l", Co2L)
register_method("lump", LUMP)
register_method("cassle", CaSSLe)
register_method("ssl_finetune", SSLFinetune)
register_method("der", DER)
register_method("si", SI)
register_method("pnn", PNN)
