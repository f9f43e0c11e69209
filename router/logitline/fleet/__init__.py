"""Gets a request's sequences computed on replicas that come, go and die. There is no HTTP in here.

A request goes fleet -> dispatch -> routing -> connection, and its lines come back
connection -> dispatch -> sequence -> ticket. Replicas go plan -> roster -> replica -> process.
"""

from logitline.fleet.fleet import Fleet
from logitline.fleet.ticket import Ticket

__all__ = ["Fleet", "Ticket"]
