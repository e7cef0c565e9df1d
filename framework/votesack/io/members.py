from votesack.io.layout import members_in as members_in  # MOVED
from votesack.io.pool import read_members as read_members  # MOVED
from votesack.io.votes import read_answers as read_answers  # MOVED
from votesack.io.votes import read_points as read_points  # MOVED
from votesack.io.votes import with_recorded as with_recorded  # MOVED
