from sekai.registry._entries import all_specs as all_specs
from sekai.registry._entries import deregister as deregister
from sekai.registry._entries import pprint_registry as pprint_registry
from sekai.registry._entries import register as register
from sekai.registry._entries import spec as spec
from sekai.registry._making import make as make
from sekai.registry._making import make_tensor as make_tensor
from sekai.registry._making import make_vec as make_vec
