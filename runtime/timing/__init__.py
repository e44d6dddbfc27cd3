"""The one clock: an event simulation of a schedule, and the traffic that it makes."""
