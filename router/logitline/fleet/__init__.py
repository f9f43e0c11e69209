"""Gets a request's sequences computed on replicas that come, go and die. There is no HTTP in here.

A request goes fleet -> placer -> routing -> connection, and its lines come back
connection -> placer -> sequence -> ticket. Replicas go specs -> roster -> replica -> process.
"""

from logitline.fleet.adapters import unknown_adapter
from logitline.fleet.binding import Adapter, Segment, segments
from logitline.fleet.fleet import Fleet
from logitline.fleet.ticket import Ticket

__all__ = ["Adapter", "Fleet", "Segment", "Ticket", "segments", "unknown_adapter"]
