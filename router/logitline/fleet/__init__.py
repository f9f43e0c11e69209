"""Gets a request's sequences computed on replicas that come, go and die. There is no HTTP in here.

A request goes fleet -> placer -> routing -> connection, and its lines come back
connection -> placer -> sequence -> ticket. Replicas go specs -> roster -> replica -> process.
Each folder imports only those after it: admin, requests, replicas, rules.
"""

from logitline.fleet.admin.adapters import unknown_adapter
from logitline.fleet.fleet import Fleet
from logitline.fleet.requests.ticket import Ticket
from logitline.fleet.rules.binding import Adapter, Segment, segments

__all__ = ["Adapter", "Fleet", "Segment", "Ticket", "segments", "unknown_adapter"]
