from votesack.policy.evaluate import Interval as Interval  # MOVED
from votesack.policy.evaluate import Judged as Judged  # MOVED
