"""Built-in environments."""

from fmdp_jax.envs.linear import LinearEnv
from fmdp_jax.envs.new_ties import NewTies
from fmdp_jax.envs.system_admin import sysadmin
from fmdp_jax.envs.terrain import Terrain

__all__ = ["LinearEnv", "NewTies", "Terrain", "sysadmin"]
