from votesack.policy.ensemble import SETUP_COLUMN as SETUP_COLUMN  # MOVED
from votesack.policy.ensemble import CallSetup as CallSetup  # MOVED
from votesack.policy.ensemble import Promise as Promise  # MOVED
