from votesack.policy.service import Metered as Metered  # MOVED
from votesack.policy.session import FAILED as FAILED  # MOVED
from votesack.policy.session import answer_of as answer_of  # MOVED
from votesack.policy.session import is_forgiving as is_forgiving  # MOVED
from votesack.policy.session import whole_answer_of as whole_answer_of  # MOVED
