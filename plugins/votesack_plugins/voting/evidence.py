from votesack_plugins.voting.vote_models import MOST_SLOTS as MOST_SLOTS  # MOVED
from votesack_plugins.voting.vote_models import NONE_OF_THESE as NONE_OF_THESE  # MOVED
from votesack_plugins.voting.vote_models import UNSEEN_ANSWERS as UNSEEN_ANSWERS  # MOVED
from votesack_plugins.voting.vote_models import ClosedModel as ClosedModel  # MOVED
from votesack_plugins.voting.vote_models import Model as Model  # MOVED
from votesack_plugins.voting.vote_models import OpenModel as OpenModel  # MOVED
from votesack_plugins.voting.vote_models import distinct_answers as distinct_answers  # MOVED
from votesack_plugins.voting.vote_models import model_for as model_for  # MOVED
